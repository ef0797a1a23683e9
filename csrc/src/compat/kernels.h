// libtorch's own CPU kernels, for where the dispatcher would call the tuned ones in their place.
#pragma once

#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/bernoulli_native.h>
#include <ATen/ops/native_batch_norm_native.h>

namespace gallop::compat {

// libtorch's kernels keep to one thread below this many elements.
constexpr int64_t kGrainSize = at::internal::GRAIN_SIZE;

// The kernels that libtorch registers for bernoulli_.float and native_batch_norm.
inline at::Tensor& stock_bernoulli(at::Tensor& self, double p,
                                   std::optional<at::Generator> generator) {
  return at::native::bernoulli_(self, p, std::move(generator));
}
inline constexpr auto& stock_batch_norm = at::native::batch_norm_cpu;

}  // namespace gallop::compat
