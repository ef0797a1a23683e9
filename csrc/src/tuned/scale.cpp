// A small tensor times a number, which is how c10d::Reducer copies each gradient into its bucket.
// The stock kernel spends longer converting the number to a float tensor than multiplying.
#include <ATen/ops/mul_cpu_dispatch.h>

#include "compat/kernels.h"
#include "compat/tensors.h"
#include "tuned/loops.h"
#include "tuned/overrides.h"

namespace gallop::tuned {
namespace {

GALLOP_VECTORIZED void scale(float* __restrict out, const float* __restrict in, int64_t count,
                             float factor) {
  const int64_t whole = count / 16 * 16;  // at -O2, only such a loop is vectorised
  for (int64_t i = 0; i < whole; ++i) out[i] = in[i] * factor;
  for (int64_t i = whole; i < count; ++i) out[i] = in[i] * factor;
}

at::Tensor& mul_out(const at::Tensor& x, const at::Tensor& number, at::Tensor& out) {
  if (!enabled() || !compat::is_wrapped_number(number) || number.scalar_type() != at::kDouble ||
      !is_float_array(x) || !is_float_array(out) || x.sizes() != out.sizes() ||
      x.numel() >= compat::kGrainSize || out.is_alias_of(x)) {
    return at::cpu::mul_out(out, x, number);
  }
  scale(out.mutable_data_ptr<float>(), x.const_data_ptr<float>(), x.numel(),
        static_cast<float>(*number.const_data_ptr<double>()));
  return out;
}

const Overrides kScaleKernels{
    [](torch::Library& aten) { aten.impl("mul.out", TORCH_FN(mul_out)); }};

}  // namespace
}  // namespace gallop::tuned
