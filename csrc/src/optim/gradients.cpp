// Work on all of a model's gradients at once: their norm, clipping and unscaling. Nothing here
// waits for a device.
#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/_foreach_clamp_max.h>
#include <ATen/ops/_foreach_clamp_min.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "compat/tensors.h"
#include "core/binding.h"

namespace gallop::optim {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// Returns the elements of a parameter's gradient, to be changed in place. A sparse gradient may
// list an index twice, so it is summed first.
Tensor elements_of(const Tensor& param) {
  if (!param.grad().is_sparse()) return param.grad();
  if (!param.grad().is_coalesced()) param.mutable_grad() = param.grad().coalesce();
  return compat::sparse_values(param.grad());
}

// The gradients that exist, in lists of one device and dtype, as the foreach kernels want them.
struct Gradients {
  explicit Gradients(const Tensors& params) {
    for (const Tensor& param : params) {
      if (!param.grad().defined()) continue;
      Tensor grad = elements_of(param);
      if (grad.numel() == 0) continue;
      auto list = std::find_if(lists.begin(), lists.end(), [&](const Tensors& other) {
        return other[0].device() == grad.device() && other[0].dtype() == grad.dtype();
      });
      (list == lists.end() ? lists.emplace_back() : *list).push_back(std::move(grad));
    }
  }

  c10::AutoGradMode no_grad{false};
  std::vector<Tensors> lists;
};

Tensor norm(const Tensors& params, double order) {
  const Gradients grads(params);
  const at::Device device = params.empty() ? at::kCPU : params[0].device();
  Tensors norms;
  for (const Tensors& list : grads.lists) {
    for (const Tensor& one : at::_foreach_norm(list, order)) norms.push_back(one.to(device));
  }
  if (norms.empty()) return at::zeros({}, at::TensorOptions(device).dtype(at::kFloat));
  return at::linalg_vector_norm(at::stack(norms), order);
}

void clip(const Tensors& params, double limit, const Tensor& total) {
  TORCH_CHECK(total.numel() == 1, "the norm has shape ", total.sizes(), ", not one element");
  const Gradients grads(params);
  // Python's limit / tensor is this product, which a true division does not always equal.
  const Tensor factor = total.reshape({}).add(1e-6).reciprocal().mul(limit).clamp_max(1.0);
  for (const Tensors& list : grads.lists) at::_foreach_mul_(list, factor.to(list[0].device()));
}

void clamp(const Tensors& params, double limit) {
  const Gradients grads(params);
  for (const Tensors& list : grads.lists) {
    at::_foreach_clamp_min_(list, -limit);
    at::_foreach_clamp_max_(list, limit);
  }
}

// Returns a flag on the scale's device: not zero if a gradient was not finite.
Tensor unscale(const Tensors& params, const Tensor& scale) {
  const Gradients grads(params);
  for (const Tensors& list : grads.lists) {
    TORCH_CHECK(list[0].scalar_type() != at::kHalf,
                "float16 gradients would underflow when unscaled: keep the parameters in float32, "
                "and let autocast compute in float16");
  }
  const auto widest = scale.is_mps() ? at::kFloat : at::kDouble;  // MPS has no float64
  const Tensor inverse = scale.to(widest).reciprocal().to(at::kFloat);
  Tensor overflow = at::zeros({}, scale.options());
  for (const Tensors& list : grads.lists) {
    const at::Device device = list[0].device();
    Tensor found = overflow.to(device);
    at::_amp_foreach_non_finite_check_and_unscale_(list, found, inverse.to(device));
    if (!found.is_same(overflow)) overflow.copy_(found);
  }
  return overflow;
}

const Definitions kGradientsFunctions{[] {
  define("gradients.norm", norm);
  define("gradients.clip", clip);
  define("gradients.clamp", clamp);
  define("gradients.unscale", unscale);
}};

}  // namespace
}  // namespace gallop::optim
