// A say in matrix products, below autograd and autocast.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/baddbmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/mm_ops.h>
#include <torch/library.h>

namespace gallop::compat {

template <class Interceptor, class Op, class Schema = typename Op::schema>
struct ProductKernel;

template <class Interceptor, class Op, class... Args>
struct ProductKernel<Interceptor, Op, at::Tensor(Args...)> {
  static bool requires_grad(const at::Tensor& operand) { return operand.requires_grad(); }
  static bool requires_grad(const at::Scalar&) { return false; }

  static at::Tensor call(c10::DispatchKeySet keys, Args... args) {
    constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                         c10::DispatchKey::BackendSelect);
    const auto compute = [&] { return Op::redispatch(keys & kBelow, args...); };
    if (!Interceptor::wanted() || !(requires_grad(args) || ...)) return compute();
    return Interceptor::intercept(compute);
  }
};

// While Interceptor::wanted(), a product of which an operand requires a gradient has the result
// Interceptor::intercept(compute), on any device.
//
// Every call passes the key BackendSelect, which only factories use. The kernels are not boxed, so
// other products pay for one more dispatch and no allocation.
template <class Interceptor>
void intercept_products() {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten",
                                            c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  library->impl("mm", TORCH_FN((ProductKernel<Interceptor, at::_ops::mm>::call)));
  library->impl("addmm", TORCH_FN((ProductKernel<Interceptor, at::_ops::addmm>::call)));
  library->impl("bmm", TORCH_FN((ProductKernel<Interceptor, at::_ops::bmm>::call)));
  library->impl("baddbmm", TORCH_FN((ProductKernel<Interceptor, at::_ops::baddbmm>::call)));
}

}  // namespace gallop::compat
