// Tensors whose elements come from somewhere else when an operator needs them.
//
// Go cannot intercept a model's use of its weights, but libtorch's dispatcher sees every operator,
// in the backward pass too. So such a tensor has a dispatch key, and its storage has a Source in
// place of memory. Views and saved tensors share both, and other tensors pay nothing. Deferred
// initialisation, parametrisations and FSDP are the three kinds of Source.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>

namespace gallop::lazy {

class Source : public std::enable_shared_from_this<Source> {
 public:
  virtual ~Source() = default;

  // Gives the storage its elements, which must stay until release().
  virtual void acquire(const c10::Storage& storage) = 0;
  virtual void release(bool /*written*/) {}

  // Each of these spares the acquire() if it returns a tensor, or true.

  // Returns what an operator should get in place of the tensor.
  virtual at::Tensor substitute() { return {}; }
  // Returns `t` in autocast's dtype.
  virtual at::Tensor cast(const at::Tensor& /*t*/, at::ScalarType /*dtype*/) { return {}; }
  // Puts off an operator that writes to its first argument, and has no other tensor.
  virtual bool record(const c10::OperatorHandle& /*op*/, c10::ArrayRef<c10::IValue> /*arguments*/) {
    return false;
  }

  // Points a storage at `memory`, which may be null, and makes this its Source.
  void attach(const c10::Storage& storage, void* memory = nullptr);

 protected:
  // The error for code that reads memory directly, and finds none.
  virtual const char* absence() const = 0;
};

// Returns null for an ordinary tensor.
std::shared_ptr<Source> source_of(const at::Tensor& t);

// Returns a marked tensor on a storage that has a Source.
at::Tensor view_of(const c10::Storage& storage, at::ScalarType dtype, at::IntArrayRef sizes,
                   at::IntArrayRef strides, int64_t offset);

// For code that passes by the dispatcher: returns the value of a parametrised tensor, or else `t`.
at::Tensor resolve(const at::Tensor& t);

}  // namespace gallop::lazy
