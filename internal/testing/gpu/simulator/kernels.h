// Runs any operator on a simulated GPU, by queueing its CPU kernel.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>

#include <functional>

namespace simulator {

// A boxed kernel. It refuses what CUDA's kernels refuse: tensors on several devices, above all.
void queueCpuKernel(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Returns `value` with `change` applied to each defined tensor in it.
c10::IValue mapTensors(const c10::IValue& value,
                       const std::function<at::Tensor(const at::Tensor&)>& change);

// While it lives, this thread's operators go straight to their kernels.
struct PlainKernels {
  c10::InferenceMode ordinary{false};
  c10::AutoGradMode no_grad{false};
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

}  // namespace simulator
