// A deferred tensor records each write, with the state that its generator had. So tensors can be
// filled in any order, or never, and each gets the values of an ordinary build. Whatever cannot be
// recorded, or reads the tensor, first fills it: deferring changes memory and time, never a result.
#include "lazy/deferred.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <deque>

#include "compat/generator.h"
#include "compat/storage.h"
#include "compat/tensors.h"
#include "core/binding.h"
#include "lazy/source.h"
#include "tuned/twister.h"

namespace gallop::lazy {
namespace {

using at::Tensor;

constexpr size_t kSmallestDeferred = 4096;  // bytes

// The part of a storage that a view shows. A step cannot hold the view, which would hold the step.
struct Region {
  explicit Region(const Tensor& t)
      : dtype(t.scalar_type()),
        sizes(t.sizes().vec()),
        strides(t.strides().vec()),
        offset(t.storage_offset()),
        dense(t.is_non_overlapping_and_dense()),
        begin(offset * t.element_size()),
        end(begin + t.element_size()) {
    for (size_t d = 0; d < sizes.size(); ++d) end += (sizes[d] - 1) * strides[d] * t.element_size();
  }

  Tensor on(const c10::Storage& storage) const {
    return compat::tensor_on(storage, dtype, sizes, strides, offset);
  }
  bool covers(const Region& other) const {
    return dense && begin <= other.begin && other.end <= end;
  }

  at::ScalarType dtype;
  std::vector<int64_t> sizes, strides;
  int64_t offset;
  bool dense;
  int64_t begin, end;  // in bytes
};

struct Step {
  Region region;
  c10::OperatorHandle op;
  torch::jit::Stack arguments;     // without the tensor, and for a random operator its generator
  Tensor before = {}, after = {};  // that generator's states
};

bool is_random(const c10::OperatorHandle& op) {
  return op.schema().name() == "aten::uniform_" || op.schema().name() == "aten::normal_";
}

bool overwrites(const c10::OperatorHandle& op) {
  return is_random(op) || op.schema().name() == "aten::fill_" ||
         op.schema().name() == "aten::zero_";
}

Tensor state_of(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

// Returns a generator in the state in which a random step began.
at::Generator generator_for(const Step& step, at::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device).clone();
  generator.set_state(step.before);
  return generator;
}

void run(const Step& step, const Tensor& target, const std::optional<at::Generator>& generator) {
  torch::jit::Stack stack{target};
  stack.insert(stack.end(), step.arguments.begin(), step.arguments.end());
  if (generator) stack.emplace_back(*generator);
  step.op.callBoxed(stack);
}

// Moves a generator to where a step would leave it. For the usual tensor on the CPU, libtorch takes
// a word for each element, or two for a double, so no number need be made. Only the last block or
// two are drawn, since what it does with a short one depends on the dtype. replay() checks the
// result.
void skip(const Step& step, const Tensor& t, const at::Generator& generator) {
  constexpr int64_t kBlock = 16;
  if (!t.is_cpu() || !t.is_contiguous() || !t.is_floating_point() || t.numel() < kBlock) {
    return run(step, at::empty_strided(t.sizes(), t.strides(), t.options()), generator);
  }
  const int64_t tail = kBlock + t.numel() % kBlock;
  const int64_t words_each = t.scalar_type() == at::kDouble ? 2 : 1;
  compat::TwisterWords(generator).skip((t.numel() - tail) * words_each, tuned::twist);
  run(step, at::empty({tail}, t.options()), generator);
}

void replay(const Step& step, const c10::Storage& storage) {
  if (!step.before.defined()) return run(step, step.region.on(storage), {});
  const at::Generator generator = generator_for(step, storage.device());
  run(step, step.region.on(storage), generator);
  TORCH_CHECK(
      state_of(generator).equal(step.after), "this libtorch's ", step.op.schema().name(),
      " does not draw as Gallop expects, so a deferred model would not get the values of an "
      "ordinary one: build it without Defer");
}

class Tape : public Source {
 public:
  // `origin` returns the elements that the steps start from, in memory that nothing else uses.
  explicit Tape(std::optional<Callback> origin = {}) : origin_(std::move(origin)) {}

  void acquire(const c10::Storage& storage) override {
    const std::lock_guard lock(deferral_mutex());
    if (filled_) return;
    const compat::ExcludeLazyKey ordinary;
    const c10::InferenceMode normal(false);
    const c10::NoGradGuard no_grad;
    const Tensor memory = origin_ ? origin_->call<Tensor>()
                                  : at::empty({static_cast<int64_t>(storage.nbytes())},
                                              at::device(storage.device()).dtype(at::kByte));
    TORCH_INTERNAL_ASSERT(memory.storage().nbytes() == storage.nbytes());
    // Each step goes as soon as it has run, and with it the tensor that it may have copied.
    for (; !steps_.empty(); steps_.pop_front()) {
      for (const c10::IValue& argument : steps_.front().arguments) {
        if (argument.isTensor()) materialize(argument.toTensor());
      }
      replay(steps_.front(), memory.storage());
    }
    filled_ = true;
    compat::take_memory(storage, memory.storage());
  }

  bool record(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) override {
    const Tensor& t = arguments[0].toTensor();
    const bool for_autograd = t.requires_grad() && c10::GradMode::is_enabled();
    if (for_autograd || t.numel() == 0 || !(overwrites(op) || op.hasTag(at::Tag::pointwise))) {
      return false;
    }
    const compat::ExcludeLazyKey ordinary;
    Step step{Region(t), op, arguments.slice(1).vec()};
    const Tensor trial = at::empty({1}, t.options()).zero_();  // so that a bad argument fails now
    if (is_random(op)) {
      const at::Generator generator = step.arguments.back().toOptional<at::Generator>().value_or(
          at::globalContext().defaultGenerator(t.device()));
      step.arguments.pop_back();
      step.before = state_of(generator);
      run(step, trial, generator_for(step, t.device()));
      skip(step, t, generator);
      step.after = state_of(generator);
    } else {
      run(step, trial, {});
    }
    if (overwrites(op)) forget(t);
    add(std::move(step));
    return true;
  }

  void add(Step step) {
    const std::lock_guard lock(deferral_mutex());
    steps_.push_back(std::move(step));
  }

  // Drops the steps that an overwrite of `t` makes needless.
  void forget(const Tensor& t) {
    const std::lock_guard lock(deferral_mutex());
    std::erase_if(steps_,
                  [written = Region(t)](const Step& s) { return written.covers(s.region); });
    if (t.is_non_overlapping_and_dense() && t.nbytes() == t.storage().nbytes()) origin_.reset();
  }

  void list_states(std::vector<Tensor>& states) const;

 private:
  const char* absence() const override {
    return "this tensor is deferred, and has no memory yet: prepare or materialise its model first";
  }

  std::optional<Callback> origin_;
  std::deque<Step> steps_;
  bool filled_ = false;
};

std::shared_ptr<Tape> tape_of(const Tensor& t) {
  return std::dynamic_pointer_cast<Tape>(source_of(t));
}

void Tape::list_states(std::vector<Tensor>& states) const {
  for (const Step& step : steps_) {
    if (step.before.defined()) states.insert(states.end(), {step.before, step.after});
    for (const c10::IValue& argument : step.arguments) {
      const auto tape = argument.isTensor() ? tape_of(argument.toTensor()) : nullptr;
      if (tape) tape->list_states(states);
    }
  }
}

const Definitions kDeferredFunctions{[] {
  define("deferred.enter", [] { return std::make_shared<compat::IncludeLazyKey>(); });
  define("deferred.is", is_deferred);
  define("deferred.assign", assign);
  define("deferred.empty_like", [](const Tensor& like, const std::vector<int64_t>& shape) {
    return deferred_empty(c10::multiply_integers(shape), like.options()).view(shape);
  });
  define("deferred.from",
         [](const std::vector<int64_t>& shape, at::ScalarType dtype, Callback origin) {
           const c10::Storage storage = compat::hollow_storage(
               at::empty({0}), c10::multiply_integers(shape) * c10::elementSize(dtype));
           std::make_shared<Tape>(std::move(origin))->attach(storage);
           return view_of(storage, dtype, shape, c10::contiguous_strides(shape), 0);
         });
  define("deferred.materialize", [](const std::vector<Tensor>& tensors) {
    for (const Tensor& t : tensors) materialize(t);
  });
  define("deferred.forget", [](const std::vector<Tensor>& tensors) {
    for (const Tensor& t : tensors) {
      if (const auto tape = tape_of(t); tape && t.numel() > 0) tape->forget(t);
      // The write may be a collective's, which would not count it.
      if (!t.is_inference()) compat::bump_version(t);
    }
  });
  // Writing to these changes the values that the tensor will get.
  define("deferred.generator_states", [](const Tensor& t) {
    std::vector<Tensor> states;
    if (const auto tape = tape_of(t)) tape->list_states(states);
    return states;
  });
}};

}  // namespace

std::recursive_mutex& deferral_mutex() {
  static auto* mutex = new std::recursive_mutex;
  return *mutex;
}

bool is_factory(const c10::FunctionSchema& schema) {
  constexpr std::string_view kNames[] = {"aten::empty", "aten::zeros", "aten::ones",
                                         "aten::full",  "aten::rand",  "aten::randn"};
  return !schema.is_mutable() && std::ranges::count(kNames, schema.name()) > 0;
}

void defer(const Tensor& empty) {
  if (empty.layout() != at::kStrided || !(empty.is_cpu() || empty.is_cuda()) ||
      empty.nbytes() < kSmallestDeferred) {
    return;
  }
  std::make_shared<Tape>()->attach(empty.storage());
  compat::set_lazy_key(empty, true);
}

Tensor deferred_empty(int64_t count, at::TensorOptions options) {
  const Tensor like = at::empty({0}, options);
  const c10::Storage storage = compat::hollow_storage(like, count * like.element_size());
  std::make_shared<Tape>()->attach(storage);
  return view_of(storage, like.scalar_type(), {count}, {1}, 0);
}

bool is_deferred(const Tensor& t) { return tape_of(t) != nullptr; }

void assign(const Tensor& to, const Tensor& from) {
  if (to.numel() == 0) return;
  const c10::NoGradGuard no_grad;
  const auto tape = tape_of(to);
  if (!tape) return void(to.copy_(from));
  // An ordinary tensor may be a view of a far larger one, or be about to change.
  const Tensor kept = is_deferred(from) ? from.detach() : from.clone();
  static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  tape->add({Region(to), copy, {kept, /*non_blocking=*/false}});
}

void materialize(const Tensor& t) {
  if (!compat::has_lazy_key(t)) return;
  if (const auto tape = tape_of(t)) tape->acquire(t.storage());
  if (!source_of(t)) compat::set_lazy_key(t, false);
}

}  // namespace gallop::lazy
