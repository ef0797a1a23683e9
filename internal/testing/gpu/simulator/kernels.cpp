// An operator must return its results' shapes at once, though its kernel runs later. libtorch's C++
// library has few meta kernels, so the shapes come from a trial run of the CPU kernel on zeros,
// which is remembered.
#include "kernels.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/empty_strided.h>

#include <cstring>
#include <set>
#include <sstream>

#include "memory.h"
#include "random.h"
#include "streams.h"

namespace simulator {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;
using Change = std::function<Tensor(const Tensor&)>;

Stack mapStack(const Stack& stack, const Change& change) {
  Stack mapped;
  for (const IValue& value : stack) mapped.push_back(mapTensors(value, change));
  return mapped;
}

std::vector<Tensor> tensorsIn(const Stack& stack) {
  std::vector<Tensor> tensors;
  mapStack(stack, [&](const Tensor& t) { return tensors.emplace_back(t); });
  return tensors;
}

bool named(const c10::OperatorHandle& op, const std::set<std::string_view>& names) {
  return names.contains(std::string_view(op.schema().name()).substr(std::strlen("aten::")));
}

// Most kernels take a CPU tensor without dimensions as a number. Only indices may be larger.
bool mayBeOnHost(const c10::OperatorHandle& op, const c10::Argument& argument, const Tensor& t) {
  const std::string& name = op.schema().name();
  if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) return false;
  if (named(op, {"index", "_index_put_impl_"}) && argument.name() == "indices") return true;
  if (name.starts_with("aten::_fused") || name.starts_with("aten::_amp")) return false;
  return t.dim() == 0;
}

c10::Device deviceOf(const c10::OperatorHandle& op, const Stack& arguments) {
  std::set<std::string> all;
  std::optional<c10::Device> device;
  const auto note = [&](c10::Device found) {
    if (found.is_cuda()) device = found = currentStream(found).device();
    all.insert(found.str());
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isDevice()) note(arguments[i].toDevice());
    for (const Tensor& t : tensorsIn({arguments[i]})) {
      if (t.is_cuda() || !mayBeOnHost(op, op.schema().arguments()[i], t)) note(t.device());
    }
  }
  TORCH_CHECK(all.size() <= 1, "Expected all tensors to be on the same device, but found at least ",
              "two devices, ", *all.begin(), " and ", *all.rbegin(), "! (in ", op.schema().name(),
              ")");
  return device.value_or(currentStream(c10::kCUDA).device());
}

// Whether a real host would need the arguments' values to know the result, or its shape.
bool needsValues(const c10::OperatorHandle& op, const Stack& arguments) {
  if (named(op, {"index", "_index_put_impl_"})) {
    return std::ranges::any_of(tensorsIn({arguments[1]}), [](const Tensor& index) {
      return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
    });
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

Tensor roundedToTf32(const Tensor& t) {
  if (t.scalar_type() != at::kFloat) return t;
  return t.view(at::kInt).add(1 << 12).bitwise_and_(-(1 << 13)).view(at::kFloat);
}

// An operator's CPU kernel, with what was settled when it was launched.
struct Kernel {
  Stack operator()(Stack stack) const {
    const PlainKernels plain;
    const auto& parameters = op.schema().arguments();
    for (size_t i = 0; i < stack.size(); ++i) {
      const std::string& name = parameters[i].name();
      if (name == "generator") stack[i] = at::detail::createCPUGenerator(seed);
      if (stack[i].isDevice()) stack[i] = c10::Device(c10::kCPU);
      // Only CUDA's softmax widens its input by itself.
      if (name == "half_to_float" && stack[i].toBool()) {
        stack[0] = stack[0].toTensor().to(at::kFloat);
        stack[i] = false;
      }
      if (name == "input_dtype") stack[i] = stack[0].toTensor().scalar_type();
    }
    if (tf32) {
      const size_t first = named(op, {"mm", "bmm"}) ? 0 : 1;
      for (const size_t i : {first, first + 1}) stack[i] = roundedToTf32(stack[i].toTensor());
    }
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return stack;
  }

  c10::OperatorHandle op;
  uint64_t seed;
  bool tf32;
};

struct Shape {
  explicit Shape(const Tensor& t)
      : sizes(t.sizes().vec()), strides(t.strides().vec()), dtype(t.scalar_type()) {}

  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  at::ScalarType dtype;
};

// What a kernel does to shapes. Tensors are counted as tensorsIn lists them.
struct Plan {
  std::vector<Shape> arguments;  // Afterwards, since an `out` argument may be resized.
  Stack results;                 // With a placeholder for each tensor.
  std::vector<std::variant<size_t, Shape>> tensors;  // Each is one of the arguments, or new.
};

Plan tryOut(const Kernel& kernel, const Stack& arguments, const Change& stand_in) {
  const Stack trial = mapStack(arguments, [&](const Tensor& t) {
    const PlainKernels plain;
    return t.is_cuda() ? stand_in(t) : t;
  });
  const std::vector<Tensor> inputs = tensorsIn(trial);
  Plan plan;
  plan.results = mapStack(kernel(trial), [&](const Tensor& result) {
    const auto same = std::ranges::find_if(inputs, [&](auto& t) { return t.is_same(result); });
    if (same != inputs.end() && kernel.op.schema().is_mutable()) {
      plan.tensors.emplace_back(static_cast<size_t>(same - inputs.begin()));
    } else {
      plan.tensors.emplace_back(Shape(result));
    }
    return at::empty_strided({}, {});
  });
  for (const Tensor& input : inputs) plan.arguments.emplace_back(input);
  return plan;
}

Tensor zerosFor(const Tensor& t) {
  const Tensor zeros = at::empty_strided(t.sizes(), t.strides(), t.options().device(at::kCPU));
  if (t.numel() > 0) std::memset(zeros.mutable_data_ptr(), 0, zeros.storage().nbytes());
  return zeros;
}

// The stream must have caught up.
Plan tryOutOnValues(const Kernel& kernel, const Stack& arguments, c10::Stream stream) {
  return tryOut(kernel, arguments, [&](const Tensor& t) { return hostView(t, stream).clone(); });
}

// All that the shapes can depend on. The numbers that an update takes, such as a learning rate,
// change at every step, and are left out.
std::string keyOf(const c10::OperatorHandle& op, const Stack& arguments) {
  const bool in_place = op.schema().name().ends_with('_');
  std::ostringstream key;
  key << op.operator_name() << std::hexfloat;
  for (const IValue& value : arguments) {
    const std::vector<Tensor> tensors = tensorsIn({value});
    for (const Tensor& t : tensors) {
      key << t.scalar_type() << t.sizes() << t.strides() << t.is_cuda()
          << t.unsafeGetTensorImpl()->is_wrapped_number();
    }
    if (value.isOptionalTensorList()) {
      for (const auto& t : value.toOptionalTensorVector()) key << (t && t->defined());
    } else if (value.isDouble()) {
      key << (in_place ? 0.5 : value.toDouble());
    } else if (tensors.empty() && !value.isTensor() && !value.isGenerator()) {
      key << value;
    }
    key << ';';
  }
  return key.str();
}

std::shared_ptr<const Plan> planFor(const Kernel& kernel, const Stack& arguments,
                                    c10::Stream stream) {
  if (needsValues(kernel.op, arguments)) {
    hostWait(markOf(stream), kernel.op.schema().name());
    return std::make_shared<Plan>(tryOutOnValues(kernel, arguments, stream));
  }
  constexpr size_t kMostPlans = 1 << 14;
  static std::mutex mutex;
  static auto& plans = *new std::unordered_map<std::string, std::shared_ptr<const Plan>>;
  const std::string key = keyOf(kernel.op, arguments);
  std::unique_lock lock(mutex);
  if (const auto known = plans.find(key); known != plans.end()) return known->second;
  lock.unlock();

  std::shared_ptr<const Plan> plan;
  try {
    plan = std::make_shared<Plan>(tryOut(kernel, arguments, zerosFor));
  } catch (const c10::Error&) {  // Zeros are no divisors, nor probabilities.
    await(markOf(stream));
    plan = std::make_shared<Plan>(tryOutOnValues(kernel, arguments, stream));
  }
  lock.lock();
  if (plans.size() == kMostPlans) plans.clear();
  return plans[key] = plan;
}

// A kernel gets the value that a CPU tensor had when it was launched.
Tensor snapshotOf(const Tensor& t) {
  const PlainKernels plain;
  const Tensor copy = t.clone();
  if (t.unsafeGetTensorImpl()->is_wrapped_number()) {
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return copy;
}

// CUDA's product of 8-bit matrices takes one layout.
void checkScaledProduct(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(
      a.stride(1) == 1 && b.stride(0) == 1,
      "Only multiplication of row-major and column-major matrices is supported by cuBLASLt");
  TORCH_CHECK(b.size(0) % 16 == 0 && b.size(1) % 16 == 0, "mat2 shape must be divisible by 16");
}

}  // namespace

IValue mapTensors(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(mapTensors(item, change));
  return list;
}

void queueCpuKernel(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const c10::Device device = deviceOf(op, arguments);
  const c10::Stream stream = currentStream(device);
  const std::vector<Tensor> inputs = tensorsIn(arguments);
  if (named(op, {"_scaled_mm"})) checkScaledProduct(inputs[0], inputs[1]);

  const bool product = named(op, {"mm", "bmm", "addmm", "baddbmm"});
  Kernel kernel{op, 0, product && at::globalContext().allowTF32CuBLAS()};
  const std::shared_ptr<const Plan> plan = planFor(kernel, arguments, stream);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape& after = plan->arguments[i];
    if (!inputs[i].sizes().equals(after.sizes)) inputs[i].resize_(after.sizes);
  }

  std::vector<Tensor> targets;  // For each result, or undefined for one of the arguments.
  const Stack results = mapStack(plan->results, [&](const Tensor&) {
    const auto& planned = plan->tensors[targets.size()];
    if (const size_t* position = std::get_if<size_t>(&planned)) {
      targets.emplace_back();
      return inputs[*position];
    }
    const Shape& shape = std::get<Shape>(planned);
    const Tensor made =
        at::empty_strided(shape.sizes, shape.strides, at::dtype(shape.dtype).device(device));
    targets.push_back(hostView(made, stream));
    return made;
  });
  stack->insert(stack->end(), results.begin(), results.end());
  if (targets.empty() && !results.empty()) return;  // The trial's numbers are the answer.

  if (const auto position = op.schema().argumentIndexWithName("generator")) {
    kernel.seed = drawSeed(arguments[*position].toOptional<at::Generator>(), device);
  }
  Stack views = mapStack(arguments, [&](const Tensor& t) {
    return t.is_cuda() ? hostView(t, stream) : snapshotOf(t);
  });
  launch(stream, [kernel, views = std::move(views), targets = std::move(targets)] {
    const std::vector<Tensor> computed = tensorsIn(kernel(views));
    const PlainKernels plain;
    for (size_t i = 0; i < targets.size(); ++i) {
      if (targets[i].defined()) targets[i].copy_(computed.at(i));
    }
  });
}

}  // namespace simulator
