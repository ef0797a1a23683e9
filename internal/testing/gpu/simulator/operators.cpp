// Gives every operator a kernel for CUDA tensors. Those here do more, or less, than queue the
// CPU's.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/resize_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "kernels.h"
#include "memory.h"
#include "streams.h"

namespace simulator {
namespace {

using at::Tensor;

constexpr c10::DispatchKeySet kCudaKey(c10::DispatchKey::CUDA);

Tensor emptyOnGpu(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                  std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                  std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(device.value_or(c10::kCUDA));
  return at::detail::empty_generic(size, &deviceAllocator(), kCudaKey, c10::dtype_or_default(dtype),
                                   format);
}

Tensor emptyStridedOnGpu(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  const c10::DeviceGuard guard(device.value_or(c10::kCUDA));
  return at::detail::empty_strided_generic(size, stride, &deviceAllocator(), kCudaKey,
                                           c10::dtype_or_default(dtype));
}

Tensor& copyWithGpu(Tensor& target, const Tensor& source, bool non_blocking) {
  at::assert_no_internal_overlap(target);
  TORCH_CHECK(at::is_expandable_to(source.sizes(), target.sizes()),
              "cannot copy a tensor of shape ", source.sizes(), " into one of shape ",
              target.sizes());
  if (target.numel() == 0) return target;
  if (source._is_zerotensor()) return target.zero_();
  const c10::Stream stream = currentStream((source.is_cuda() ? source : target).device());
  const PlainKernels plain;
  Tensor from = source.is_cuda() ? hostView(source, stream) : source.alias();
  const Tensor to = target.is_cuda() ? hostView(target, stream) : target.alias();

  // The driver stages pageable memory on its way to the GPU. Pinned memory is read when the copy
  // runs.
  if (source.is_cpu() && !source.is_pinned()) from = from.clone();
  const bool between_gpus = source.is_cuda() && target.is_cuda();
  if (between_gpus) block(stream, markOf(currentStream(target.device())));
  launch(stream, [to, from] {
    const PlainKernels plain;
    to.copy_(from);
  });
  if (between_gpus) {
    block(currentStream(target.device()), markOf(stream));
  } else if (!non_blocking || (target.is_cpu() && !target.is_pinned())) {
    hostWait(markOf(stream), target.is_cpu() ? "a copy to the host" : "a copy from the host");
  }
  return target;
}

const Tensor& resizeOnGpu(const Tensor& t, at::IntArrayRef size,
                          std::optional<at::MemoryFormat> format) {
  const auto needed = static_cast<int64_t>(
      at::detail::computeStorageNbytesContiguous(size, t.itemsize(), t.storage_offset()));
  const auto held = static_cast<int64_t>(t.storage().nbytes());
  if (needed > held) {
    const PlainKernels plain;
    const Tensor larger = emptyOnGpu({needed}, at::kByte, {}, t.device(), {}, {});
    larger.narrow(0, 0, held).copy_(larger.new_empty({0}).set_(t.storage()));
    t.storage().set_data_ptr_noswap(std::move(larger.storage().mutable_data_ptr()));
    t.storage().set_nbytes(needed);
  }
  return at::native::resize_(t, size, format);
}

// The CPU kernel takes no generator, and would draw from the CPU's.
std::tuple<Tensor, Tensor> dropoutOnGpu(const Tensor& x, double p, std::optional<bool> train) {
  if (!train.value_or(true)) return {x.clone(), at::ones_like(x, at::kBool)};
  const Tensor mask = at::empty_like(x, at::kBool).bernoulli_(1 - p);
  return {x.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

void recordStream(Tensor& t, at::Stream stream) {
  deviceAllocator().recordStream(t.storage().data_ptr(), stream);
}

// For operators that touch no element.
void runCpuKernelNow(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Composite kernels come before a fallback, but some choose by device among kernels that this
// libtorch lacks, and those for lists wait where CUDA's do not.
bool needsKernel(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name.starts_with("aten::") &&
         (op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || name.starts_with("aten::_foreach") ||
          name == "aten::convolution" || name == "aten::convolution_backward");
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", emptyOnGpu);
  m.impl("empty_strided", emptyStridedOnGpu);
  m.impl("copy_", copyWithGpu);
  m.impl("resize_", resizeOnGpu);
  m.impl("native_dropout", dropoutOnGpu);
  m.impl("record_stream", recordStream);
  for (const char* name : {"_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"}) {
    m.impl(name, [](const Tensor&, const Tensor&, at::IntArrayRef, at::IntArrayRef, int64_t) {
      return false;
    });
  }
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real",
                           "view_as_complex", "is_set_to", "set_.source_Tensor",
                           "set_.source_Storage", "set_.source_Storage_storage_offset"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<runCpuKernelNow>());
  }
  // It only chooses between two other operators, of which one gives a sparse tensor.
  m.impl("_embedding_bag_backward", torch::CppFunction::makeFromBoxedFunction<runCpuKernelNow>());

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const c10::OperatorHandle op = *dispatcher.findOp(name);
    // Those that make sparse tensors are in sparse.cpp.
    if (needsKernel(op) && !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
        name.name != "aten::_to_sparse") {
      m.impl(c10::toString(name).c_str(),
             torch::CppFunction::makeFromBoxedFunction<queueCpuKernel>());
    }
  }
}

}  // namespace simulator
