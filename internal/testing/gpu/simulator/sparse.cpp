// Sparse (COO) tensors on a simulated GPU. Their indices and values are dense tensors there, and
// arithmetic on them goes by way of the host, with a wait, as much of CUDA's own does.
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "kernels.h"

namespace simulator {
namespace {

// For operators that only assemble a sparse tensor, or take it apart.
void runSparseCpuKernelNow(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::OptionalDeviceGuard guard;  // A new sparse tensor is on the current GPU.
  for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (value.isTensor() && value.toTensor().is_cuda())
      guard.reset_device(value.toTensor().device());
    if (value.isDevice() && value.toDevice().is_cuda()) guard.reset_device(value.toDevice());
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

void runOnHost(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const PlainKernels plain;
  const auto& parameters = op.schema().arguments();
  std::vector<std::pair<at::Tensor, at::Tensor>> written;  // On the GPU, and on the host.
  c10::Device device = c10::kCUDA;
  for (size_t i = 0; i < parameters.size(); ++i) {
    c10::IValue& value = torch::jit::peek(*stack, i, parameters.size());
    value = mapTensors(value, [&](const at::Tensor& t) {
      if (!t.is_cuda()) return t;
      device = t.device();
      const at::Tensor copy = t.cpu();
      if (const auto* alias = parameters[i].alias_info(); alias != nullptr && alias->isWrite()) {
        written.emplace_back(t, copy);
      }
      return copy;
    });
  }
  op.callBoxed(stack);

  for (const auto& [original, copy] : written) {
    if (!original.is_sparse()) original.resize_(copy.sizes());
    original.copy_(copy);
  }
  const size_t results = op.schema().returns().size();
  for (size_t i = 0; i < results; ++i) {
    c10::IValue& value = torch::jit::peek(*stack, i, results);
    value = mapTensors(value, [&](const at::Tensor& t) {
      for (const auto& [original, copy] : written) {
        if (copy.is_same(t)) return original;
      }
      return t.to(device);
    });
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, SparseCUDA, m) {
  const std::set<std::string> structural{"aten::_sparse_coo_tensor_with_dims",
                                         "aten::_sparse_coo_tensor_with_dims_and_tensors",
                                         "aten::sparse_dim",
                                         "aten::dense_dim",
                                         "aten::_dimI",
                                         "aten::_dimV",
                                         "aten::_nnz",
                                         "aten::is_coalesced",
                                         "aten::_coalesced_",
                                         "aten::_indices",
                                         "aten::_values",
                                         "aten::indices",
                                         "aten::values",
                                         "aten::empty",
                                         "aten::empty_like",
                                         "aten::zeros_like",
                                         "aten::sparse_resize_",
                                         "aten::sparse_resize_and_clear_",
                                         "aten::resize_as_sparse_",
                                         "aten::copy_",
                                         "aten::copy_sparse_to_sparse_",
                                         "aten::clone",
                                         "aten::zero_"};
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::") ||
        !dispatcher.findOp(name)->hasKernelForDispatchKey(c10::DispatchKey::SparseCPU)) {
      continue;
    }
    m.impl(c10::toString(name).c_str(),
           structural.contains(name.name)
               ? torch::CppFunction::makeFromBoxedFunction<runSparseCpuKernelNow>()
               : torch::CppFunction::makeFromBoxedFunction<runOnHost>());
  }
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  for (const char* name : {"_to_sparse", "_to_sparse.sparse_dim"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<runOnHost>());
  }
}

}  // namespace simulator
