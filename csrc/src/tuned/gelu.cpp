// GELU, for which libtorch has oneDNN look up or compile a kernel at each call.
#include <ATen/core/Tensor.h>
#include <ATen/ops/gelu_backward_cpu_dispatch.h>
#include <ATen/ops/gelu_cpu_dispatch.h>

#include <string_view>

#include "tuned/overrides.h"
#include "tuned/vectors.h"

namespace gallop::tuned {
namespace {

using at::Tensor;

bool takes_gelu(const Tensor& x, std::string_view approximate) {
  constexpr int64_t kShortestRow = 32;
  return vectors() != nullptr && approximate == "none" && suits_vectors(x) && x.dim() > 1 &&
         x.is_contiguous() && x.size(-1) >= kShortestRow;
}

Tensor gelu(const Tensor& x, std::string_view approximate) {
  if (!takes_gelu(x, approximate)) return at::cpu::gelu(x, approximate);
  const Tensor y = at::empty(x.sizes(), x.options());
  run_rows(rows_of({x}, {y}), vectors()->gelu);
  return y;
}

Tensor gelu_backward(const Tensor& grad, const Tensor& x, std::string_view approximate) {
  if (!takes_gelu(x, approximate) || !takes_gelu(grad, approximate) || grad.sizes() != x.sizes() ||
      grad.dtype() != x.dtype()) {
    return at::cpu::gelu_backward(grad, x, approximate);
  }
  const Tensor x_grad = at::empty(x.sizes(), x.options());
  run_rows(rows_of({grad, x}, {x_grad}), vectors()->gelu_backward);
  return x_grad;
}

const Overrides kGeluKernels{[](torch::Library& aten) {
  aten.impl("gelu", TORCH_FN(gelu));
  aten.impl("gelu_backward", TORCH_FN(gelu_backward));
}};

}  // namespace
}  // namespace gallop::tuned
