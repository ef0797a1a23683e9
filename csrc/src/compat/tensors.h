// What a tensor keeps to itself.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/Tensor.h>

namespace gallop::compat {

// A handle is the address of a TensorImpl and owns one count of it, just as an at::Tensor does. So
// a tensor crosses to Go without an allocation.
inline uintptr_t to_handle(at::Tensor tensor) {
  return reinterpret_cast<uintptr_t>(tensor.unsafeReleaseTensorImpl());
}
inline at::Tensor from_handle(uintptr_t handle) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return at::Tensor(Pointer::reclaim_copy(reinterpret_cast<c10::TensorImpl*>(handle)));
}
inline void release_tensor(uintptr_t handle) {
  c10::raw::intrusive_ptr::decref(reinterpret_cast<c10::TensorImpl*>(handle));
}

// All references to a tensor share its TensorImpl, and all its views share a StorageImpl.
inline uintptr_t identity_of(const at::Tensor& t) {
  return reinterpret_cast<uintptr_t>(t.unsafeGetTensorImpl());
}
inline uintptr_t storage_identity_of(const at::Tensor& t) {
  return reinterpret_cast<uintptr_t>(t.storage().unsafeGetStorageImpl());
}

// The count of writes in place, by which autograd notices that a saved tensor has changed.
inline int64_t version_of(const at::Tensor& t) { return t._version(); }
inline void bump_version(const at::Tensor& t) { t.unsafeGetTensorImpl()->bump_version(); }

// Autograd stands for a gradient of zeros by a flag on a tensor that has no memory.
inline bool is_zero_tensor(const at::Tensor& t) { return t._is_zerotensor(); }

// A view of a sparse tensor's values that autograd does not follow, so it may be written in place.
inline at::Tensor sparse_values(const at::Tensor& t) { return t._values(); }

// The tensor that Python makes of the 2 in x * 2. A flag keeps it from promoting x's dtype.
inline at::Tensor wrap_number(const at::Scalar& number) {
  return at::native::wrapped_scalar_tensor(number);
}
inline bool is_wrapped_number(const at::Tensor& t) {
  return t.unsafeGetTensorImpl()->is_wrapped_number();
}

}  // namespace gallop::compat
