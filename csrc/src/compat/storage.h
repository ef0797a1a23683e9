// Storages that have a size but no memory, and the dispatch key that marks the tensors on them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/headeronly/version.h>

#include <memory>

namespace gallop::compat {

// libtorch leaves this key empty. It comes before autocast and autograd, and views inherit it.
constexpr c10::DispatchKey kLazyKey = c10::DispatchKey::DeferredInit;

inline bool has_lazy_key(const at::Tensor& t) { return t.defined() && t.key_set().has(kLazyKey); }

inline void set_lazy_key(const at::Tensor& t, bool on) {
  struct Access : c10::TensorImpl {
    using c10::TensorImpl::key_set_;
  };
  c10::DispatchKeySet& keys = t.unsafeGetTensorImpl()->*(&Access::key_set_);
  keys = on ? keys.add(kLazyKey) : keys.remove(kLazyKey);
}

// While one of these lives, its thread's operators all have the key, or none has.
struct IncludeLazyKey : c10::impl::IncludeDispatchKeyGuard {
  IncludeLazyKey() : IncludeDispatchKeyGuard(kLazyKey) {}
};
struct ExcludeLazyKey : c10::impl::ExcludeDispatchKeyGuard {
  ExcludeLazyKey() : ExcludeDispatchKeyGuard(kLazyKey) {}
};
inline bool is_lazy_key_included() { return c10::impl::tls_is_dispatch_key_included(kLazyKey); }

// A storage keeps its owner where an allocator keeps what it must free, so the two end together.
inline void delete_owner(void* owner) { delete static_cast<std::shared_ptr<void>*>(owner); }

inline std::shared_ptr<void> owner_of(const c10::Storage& storage) {
  const c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  const auto* owner = data.cast_context<std::shared_ptr<void>>(delete_owner);
  return owner != nullptr ? *owner : nullptr;
}

// Ends the error for asking a storage's address. The caller must then set that address.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
// These versions cannot undo it. Only an explicit instantiation may name the private flag.
using StorageFlag = bool c10::StorageImpl::*;
inline StorageFlag access_error_flag();
template <StorageFlag kFlag>
struct ExposeFlag {
  friend StorageFlag access_error_flag() { return kFlag; }
};
template struct ExposeFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

inline void allow_access(c10::StorageImpl& impl) { impl.*access_error_flag() = false; }
#else
inline void allow_access(c10::StorageImpl& impl) { impl.clear_data_ptr_access_error_msg_(); }
#endif

// Points a storage at memory that it does not own. With none, its size stays, so that views can
// still be made, and code that asks for its address gets the error `absent`.
inline void lend(const c10::Storage& storage, std::shared_ptr<void> owner, void* memory,
                 const char* absent) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  allow_access(impl);
  impl.set_data_ptr_noswap(
      {memory, new std::shared_ptr<void>(std::move(owner)), delete_owner, impl.device()});
  if (memory == nullptr) impl.release_data_and_set_meta_custom_data_ptr_error_msg_(absent);
}

// Makes a storage an ordinary one, with the memory of another, which is left with none.
inline void take_memory(const c10::Storage& storage, const c10::Storage& from) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  allow_access(impl);
  impl.set_data_ptr_noswap(from.unsafeGetStorageImpl()->set_data_ptr({nullptr, from.device()}));
}

// Returns a storage of `bytes` that has no memory yet, on the device of `like`.
inline c10::Storage hollow_storage(const at::Tensor& like, size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, like.device()),
          like.storage().allocator(), /*resizable=*/true};
}

// Returns a tensor on a storage, without an operator, and so without any link in autograd.
inline at::Tensor tensor_on(c10::Storage storage, at::ScalarType dtype, at::IntArrayRef sizes,
                            at::IntArrayRef strides, int64_t offset) {
  const c10::DispatchKeySet keys(at::dtype(dtype).device(storage.device()).computeDispatchKey());
  auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                       c10::scalarTypeToTypeMeta(dtype));
  made.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return made;
}

}  // namespace gallop::compat
