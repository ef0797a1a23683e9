// Activation checkpointing. Inside a region, what autograd would save for backward is dropped, and
// the first node that needs any of it runs the region again.
#include "autograd/recompute.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <mutex>

#include "compat/devices.h"
#include "compat/engine.h"
#include "compat/products.h"
#include "compat/tensors.h"
#include "core/binding.h"

namespace gallop::autograd {
namespace {

using at::Tensor;
using torch::autograd::SavedVariable;
using torch::autograd::SavedVariableHooks;
using Compute = c10::function_ref<Tensor()>;

// The random and autocast state of the calling thread.
class Ambient {
 public:
  explicit Ambient(const std::vector<at::Device>& devices)
      : cache_(at::autocast::is_autocast_cache_enabled()) {
    for (const at::Device device : devices) {
      at::Generator generator = at::globalContext().defaultGenerator(device);
      const std::lock_guard lock(generator.mutex());
      random_.emplace_back(generator, generator.get_state());
    }
    // Every type, since autocast.cpp keeps its mark for fp8 under one that has no autocast.
    for (int i = 0; i < at::COMPILE_TIME_MAX_DEVICE_TYPES; ++i) {
      const auto type = static_cast<at::DeviceType>(i);
      dtypes_[i] = at::autocast::get_autocast_dtype(type);
      if (at::autocast::is_autocast_available(type)) {
        enabled_.emplace_back(type, at::autocast::is_autocast_enabled(type));
      }
    }
  }

  void restore() const {
    for (auto [generator, state] : random_) {
      const std::lock_guard lock(generator.mutex());
      generator.set_state(state);
    }
    for (const auto& [type, enabled] : enabled_) at::autocast::set_autocast_enabled(type, enabled);
    for (int i = 0; i < at::COMPILE_TIME_MAX_DEVICE_TYPES; ++i) {
      at::autocast::set_autocast_dtype(static_cast<at::DeviceType>(i), dtypes_[i]);
    }
    at::autocast::set_autocast_cache_enabled(cache_);
  }

 private:
  std::vector<std::pair<at::Generator, Tensor>> random_;
  std::vector<std::pair<at::DeviceType, bool>> enabled_;
  std::array<at::ScalarType, at::COMPILE_TIME_MAX_DEVICE_TYPES> dtypes_;
  bool cache_;
};

// While it lives, it decides how this thread's saved tensors are kept.
class Saver {
 public:
  Saver() : outer_(std::exchange(innermost, this)) {}
  Saver(const Saver&) = delete;
  virtual ~Saver() {
    Saver** link = &innermost;  // Go's coroutines share a thread, and can end regions out of order
    while (*link != this) link = &(*link)->outer_;
    *link = outer_;
  }
  virtual std::unique_ptr<SavedVariableHooks> make_hooks() = 0;
  virtual size_t saved() const = 0;
  virtual void forget_after(size_t count) = 0;
  // Returns the result of a matrix product that autograd is recording.
  virtual Tensor product(Compute compute) = 0;

  static inline thread_local Saver* innermost = nullptr;

 private:
  Saver* outer_;
};

std::unique_ptr<SavedVariableHooks> innermost_hooks() {
  return Saver::innermost != nullptr ? Saver::innermost->make_hooks() : nullptr;
}

// Sees each matrix product on its way from autograd to its kernel.
struct Products {
  static bool wanted() { return Saver::innermost != nullptr && c10::GradMode::is_enabled(); }
  static Tensor intercept(Compute compute) { return Saver::innermost->product(compute); }
};

// One tensor that a region dropped.
struct Slot {
  c10::DimVector sizes;
  at::ScalarType dtype;
  int64_t version;
  Tensor value;  // from its recomputation until its use
};

constexpr char kNotRepeatable[] =
    "a checkpointed function must do the same each time it runs, but when run again it ";
constexpr char kModified[] =
    "a tensor that a checkpointed function needs for its gradient was modified in place";

struct Region {
  Region(Callback function, std::vector<at::Device> devices)
      : function(std::move(function)), devices(std::move(devices)), ambient(this->devices) {}
  void recompute();

  Callback function;
  std::vector<at::Device> devices;
  Ambient ambient;
  std::vector<SavedVariable> inputs;
  std::vector<std::weak_ptr<Slot>> slots;  // each lives as long as its node needs it
  // Kept results, by the number of tensors that were saved before each. The second run finds them
  // by that position, so work without gradients, such as filling a cache once, does not put it out
  // of step.
  std::map<size_t, Tensor> products;
  std::recursive_mutex mutex;
};

// Fills a region's slots, in order, with what its second run saves.
class Refill : public Saver {
 public:
  explicit Refill(Region& region) : slots_(region.slots), products_(region.products) {
    while (!slots_.empty() && slots_.back().expired()) slots_.pop_back();
  }
  bool done() const { return filled_ == slots_.size(); }

 private:
  struct Hooks : SavedVariableHooks {
    explicit Hooks(Refill& refill) : refill(refill) {}
    void call_pack_hook(const Tensor& tensor) override {
      value = tensor.tensor_data();
      refill.take(value, tensor.requires_grad());
    }
    Tensor call_unpack_hook() override { return value; }
    Refill& refill;  // for packing only
    Tensor value;
  };

  std::unique_ptr<SavedVariableHooks> make_hooks() override {
    return std::make_unique<Hooks>(*this);
  }

  size_t saved() const override { return filled_; }
  void forget_after(size_t count) override { filled_ = count; }

  // A result is handed over once. A pass through a retained graph computes it again.
  Tensor product(Compute compute) override {
    auto kept = products_.extract(filled_);
    return kept ? std::move(kept.mapped()) : compute();
  }

  void take(const Tensor& value, bool differentiable) {
    if (const auto slot = done() ? nullptr : slots_[filled_].lock()) {
      TORCH_CHECK(value.sizes().equals(slot->sizes) && value.scalar_type() == slot->dtype,
                  kNotRepeatable, "saved ", value.scalar_type(), value.sizes(), " in place of ",
                  slot->dtype, at::IntArrayRef(slot->sizes));
      // A buffer may change with each run. A parameter may not.
      TORCH_CHECK(!differentiable || compat::version_of(value) == slot->version, kModified);
      slot->version = compat::version_of(value);
      slot->value = value;
    }
    if (!done()) ++filled_;
    if (done()) throw std::runtime_error("the checkpointed function need not run further");
  }

  std::vector<std::weak_ptr<Slot>> slots_;
  std::map<size_t, Tensor>& products_;
  size_t filled_ = 0;
};

void Region::recompute() {
  std::vector<Tensor> arguments;
  for (const SavedVariable& input : inputs) arguments.push_back(input.unpack());
  const c10::AutoGradMode recording(true);
  const Ambient now(devices);
  Refill refill(*this);
  try {
    ambient.restore();
    // Nothing would clear casts that were cached now, and the weights are about to change.
    at::autocast::set_autocast_cache_enabled(false);
    function.call(arguments);
  } catch (...) {
    now.restore();
    if (refill.done()) return;
    throw;
  }
  now.restore();
  TORCH_CHECK(refill.done(), kNotRepeatable, "saved fewer tensors");
}

// Drops what a region's first run saves.
class Drop : public Saver {
 public:
  Drop(std::shared_ptr<Region> region, bool keep_products)
      : region_(std::move(region)), keep_products_(keep_products) {}

  // The second run stops at the last saved tensor, and needs no product that comes after it.
  ~Drop() override {
    const std::lock_guard lock(region_->mutex);
    region_->products.erase(region_->slots.size());
  }

 private:
  struct Hooks : SavedVariableHooks {
    explicit Hooks(std::shared_ptr<Region> region) : region(std::move(region)) {}
    void call_pack_hook(const Tensor& tensor) override {
      slot = std::make_shared<Slot>(Slot{
          c10::DimVector(tensor.sizes()), tensor.scalar_type(), compat::version_of(tensor), {}});
      const std::lock_guard lock(region->mutex);
      region->slots.push_back(slot);
    }
    Tensor call_unpack_hook() override {
      const std::lock_guard lock(region->mutex);
      if (!slot->value.defined()) region->recompute();
      Tensor value = std::exchange(slot->value, Tensor());
      TORCH_CHECK(compat::version_of(value) == slot->version, kModified);
      return value;
    }
    std::shared_ptr<Region> region;
    std::shared_ptr<Slot> slot;
  };

  std::unique_ptr<SavedVariableHooks> make_hooks() override {
    return std::make_unique<Hooks>(region_);
  }

  size_t saved() const override { return region_->slots.size(); }
  void forget_after(size_t count) override {
    const std::lock_guard lock(region_->mutex);
    region_->slots.resize(count);
  }

  // It keeps a copy, since the function may write to the result. Version counters would not always
  // show that: matmul returns a view that has a counter of its own.
  Tensor product(Compute compute) override {
    // Products inside this one's kernel are not seen again, as the second run skips that kernel.
    if (!std::exchange(keep_products_, false)) return compute();
    const auto resume = c10::make_scope_exit([this] { keep_products_ = true; });
    Tensor result = compute();
    const std::lock_guard lock(region_->mutex);
    region_->products.try_emplace(saved(), result.clone());
    return result;
  }

  std::shared_ptr<Region> region_;
  bool keep_products_;
};

std::shared_ptr<Drop> begin_region(Callback function,
                                   const std::vector<std::optional<Tensor>>& inputs,
                                   bool keep_products) {
  // The function may move its inputs to any GPU, and draw there.
  std::vector<at::Device> devices{at::kCPU};
  const int gpus = compat::gpu_count();
  for (int index = 0; index < gpus; ++index) devices.emplace_back(at::kCUDA, index);
  for (const auto& input : inputs) {
    if (input && !input->is_meta() && std::ranges::count(devices, input->device()) == 0) {
      devices.push_back(input->device());
    }
  }
  auto region = std::make_shared<Region>(std::move(function), std::move(devices));
  // Saved before the region begins, so that an enclosing one drops them in its turn.
  for (const auto& input : inputs) region->inputs.emplace_back(input, /*is_output=*/false);
  return std::make_shared<Drop>(std::move(region), keep_products);
}

const Definitions kRecomputeFunctions{[] {
  compat::install_saved_tensor_hooks<innermost_hooks>();
  compat::intercept_products<Products>();
  define("recompute.region", begin_region);
}};

}  // namespace

size_t saved_in_region() { return Saver::innermost != nullptr ? Saver::innermost->saved() : 0; }

void forget_saved_in_region(size_t count) {
  if (Saver::innermost != nullptr) Saver::innermost->forget_after(count);
}

}  // namespace gallop::autograd
