// Fused optimizer steps. They read the gradients here, so a step makes no handles in Go.
//
// The fused kernels walk raw memory and check nothing: every tensor that reaches one must be laid
// out exactly as its parameter is.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_fused_adagrad.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/hardshrink.h>
#include <c10/core/GradMode.h>

#include <cmath>

#include "compat/tensors.h"
#include "core/binding.h"

namespace gallop::optim {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Flag = std::optional<Tensor>;

bool is_plain(const Tensor& t) {
  return t.layout() == at::kStrided && !t.is_neg() && !compat::is_zero_tensor(t);
}

// Returns a gallop_gradient. Fusable parameters of one kind can share a kernel call.
int64_t kind_of(const Tensor& param) {
  const Tensor& grad = param.grad();
  if (!grad.defined()) return GALLOP_GRADIENT_NONE;
  if (grad.layout() != at::kStrided) return GALLOP_GRADIENT_SPARSE;
  const auto dtype = param.scalar_type();
  const bool has_kernel =
      (param.is_cpu() || param.is_cuda()) &&
      (dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16);
  if (!has_kernel || !is_plain(param) || !param.is_non_overlapping_and_dense()) {
    return GALLOP_GRADIENT_DENSE;
  }
  return GALLOP_GRADIENT_FUSABLE + static_cast<int64_t>(dtype) + 256 * (param.get_device() + 1);
}

// Returns `tensor`, or a copy of it with the parameter's device, dtype and strides.
Tensor like(const Tensor& param, const Tensor& tensor, const char* what) {
  TORCH_CHECK(tensor.sizes() == param.sizes(), "a parameter has shape ", param.sizes(), " but its ",
              what, " has shape ", tensor.sizes(), ": make a new optimizer after resizing it");
  const bool same =
      is_plain(tensor) && tensor.dtype() == param.dtype() && tensor.device() == param.device() &&
      (tensor.strides() == param.strides() || (tensor.is_contiguous() && param.is_contiguous()));
  return same ? tensor : at::empty_like(param).copy_(tensor);
}

// Moves state to where its parameter is now. Go's handle stays valid.
void follow(const Tensor& param, const Tensor& slot) {
  const Tensor moved = like(param, slot, "optimizer state");
  if (!moved.is_same(slot)) slot.set_data(moved);
}

// The arguments of one kernel call, checked. Counts the step unless `skip` is set.
struct Batch {
  Batch(const Tensors& params, std::initializer_list<const Tensors*> slots, const Tensors& steps,
        const Flag& skip) {
    const int64_t kind = kind_of(params.at(0));
    for (size_t i = 0; i < params.size(); ++i) {
      TORCH_CHECK(kind >= GALLOP_GRADIENT_FUSABLE && kind_of(params[i]) == kind,
                  "a parameter or its gradient changed during the step");
      grads.push_back(like(params[i], params[i].grad(), "gradient"));
      for (const Tensors* slot : slots) {
        if (!slot->empty()) follow(params[i], slot->at(i));
      }
    }
    const at::Device device = params[0].device();
    // The kernels skip only if the flag is exactly 1, and a sum over ranks may be more.
    if (skip) found_inf = skip->ne(0).to(device, at::kFloat).reshape({});
    for (const Tensor& param : params) compat::bump_version(param);
    count(steps, device);
  }

  void count(const Tensors& steps, at::Device device) const {
    for (const Tensor& step : steps) {
      if (step.device() != device) step.set_data(step.to(device));
    }
    if (device.is_cpu()) {  // an operator for each would cost more than a small model's update
      const float taken = found_inf ? 1 - *found_inf->const_data_ptr<float>() : 1;
      for (const Tensor& step : steps) *step.mutable_data_ptr<float>() += taken;
    } else if (!steps.empty()) {
      at::_foreach_add_(steps, 1);
      if (found_inf) at::_foreach_add_(steps, *found_inf, -1);
    }
  }

  at::AutoDispatchBelowADInplaceOrView no_autograd;
  Tensors grads;
  Flag found_inf;
};

// Where the gradient stays zero, as behind a dead ReLU, Adam's moments decay to denormal numbers
// and stick there, and many CPUs are far slower on those. So moments that are nearly there, and far
// too small to move a weight, become zero. The step count says when, which a resumed run repeats.
void flush_moments(const Tensors& means, const Tensors& squares, const Tensors& steps, double eps) {
  constexpr float kEvery = 32;
  if (!means[0].is_cpu() || eps < 1e-12) return;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (std::fmod(*steps[i].const_data_ptr<float>(), kEvery) != 0) continue;
    at::hardshrink_outf(means[i], 1e-30, const_cast<Tensor&>(means[i]));
    at::hardshrink_outf(squares[i], 1e-36, const_cast<Tensor&>(squares[i]));
  }
}

const Definitions kFusedFunctions{[] {
  define("optim.kinds", [](const Tensors& params) {
    std::vector<int64_t> kinds;
    for (const Tensor& param : params) kinds.push_back(kind_of(param));
    return kinds;
  });
  define("optim.identity", compat::identity_of);
  define("optim.follow", [](const Tensor& param, const Tensors& slots) {
    const c10::AutoGradMode no_grad(false);
    for (const Tensor& slot : slots) follow(param, slot);
  });
  define("optim.sgd",
         [](const Tensors& params, const Tensors& buffers, const Flag& skip, double decay,
            double momentum, double lr, double dampening, bool nesterov, bool maximize) {
           const Batch batch(params, {&buffers}, {}, skip);
           at::_fused_sgd_(params, batch.grads, buffers, decay, momentum, lr, dampening, nesterov,
                           maximize, /*is_first_step=*/false, std::nullopt, batch.found_inf);
         });
  define("optim.adam", [](const Tensors& params, const Tensors& means, const Tensors& squares,
                          const Tensors& maxima, const Tensors& steps, const Flag& skip, double lr,
                          double beta1, double beta2, double decay, double eps, bool maximize,
                          bool decoupled) {
    const Batch batch(params, {&means, &squares, &maxima}, steps, skip);
    if (decoupled) {
      at::_fused_adamw_(params, batch.grads, means, squares, maxima, steps, lr, beta1, beta2, decay,
                        eps, !maxima.empty(), maximize, std::nullopt, batch.found_inf);
    } else {
      at::_fused_adam_(params, batch.grads, means, squares, maxima, steps, lr, beta1, beta2, decay,
                       eps, !maxima.empty(), maximize, std::nullopt, batch.found_inf);
    }
    if (!skip || (params[0].is_cpu() && !skip->is_nonzero())) {
      flush_moments(means, squares, steps, eps);
    }
  });
  define("optim.adagrad",
         [](const Tensors& params, const Tensors& sums, const Tensors& steps, const Flag& skip,
            double lr, double lr_decay, double decay, double eps, bool maximize) {
           const Batch batch(params, {&sums}, steps, skip);
           at::_fused_adagrad_(params, batch.grads, sums, steps, lr, lr_decay, decay, eps, maximize,
                               std::nullopt, batch.found_inf);
         });

  // Python calls these two from the C library, and Go's own differ in the last bit.
  define("optim.pow", [](double base, double exponent) { return std::pow(base, exponent); });
  define("optim.cos", [](double angle) { return std::cos(angle); });
}};

}  // namespace
}  // namespace gallop::optim
