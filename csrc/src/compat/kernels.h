// libtorch's own CPU kernels, for where the dispatcher would call the tuned ones in their place.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/bernoulli_native.h>
#include <ATen/ops/native_batch_norm_native.h>

namespace at::native {
// Exported, but its header is not shipped. It is weak, so that a libtorch without it still loads.
[[gnu::weak, gnu::visibility("default")]] void mkldnn_matmul(const Tensor& a, const Tensor& b,
                                                             const Tensor& result, float beta,
                                                             float alpha);
}  // namespace at::native

namespace gallop::compat {

// libtorch's kernels keep to one thread below this many elements.
constexpr int64_t kGrainSize = at::internal::GRAIN_SIZE;

// The kernels that libtorch registers for bernoulli_.float and native_batch_norm.
inline at::Tensor& stock_bernoulli(at::Tensor& self, double p,
                                   std::optional<at::Generator> generator) {
  return at::native::bernoulli_(self, p, std::move(generator));
}
inline constexpr auto& stock_batch_norm = at::native::batch_norm_cpu;

inline bool has_onednn_matmul() { return at::native::mkldnn_matmul != nullptr; }

// result = beta * result + a b. It refuses CPUs without AVX-512, and some versions refuse float32
// or round it to bfloat16.
inline void onednn_matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& result,
                          float beta) {
  at::native::mkldnn_matmul(a, b, result, beta, /*alpha=*/1);
}

}  // namespace gallop::compat
