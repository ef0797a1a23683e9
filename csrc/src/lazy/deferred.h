// Deferred initialisation: tensors that keep a list of what was done to them, in place of memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <mutex>

namespace gallop::lazy {

// Whether an operator makes a tensor with aten::empty and fills it in place.
bool is_factory(const c10::FunctionSchema& schema);

// Takes the memory of a tensor that aten::empty has just made, unless it is too small to matter.
void defer(const at::Tensor& empty);

// Returns a flat tensor that has no memory until it is read.
at::Tensor deferred_empty(int64_t count, at::TensorOptions options);

bool is_deferred(const at::Tensor& t);

// Copies `from` into `to`. If both are deferred, that waits until `to` is read.
void assign(const at::Tensor& to, const at::Tensor& from);

// Makes a deferred tensor an ordinary one, and leaves any other as it is.
void materialize(const at::Tensor& t);

// Held while a storage changes, since several threads may be the first to read one.
std::recursive_mutex& deferral_mutex();

}  // namespace gallop::lazy
