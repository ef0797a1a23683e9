// The backward pass of a loss, for the parts of the shim that do work around it.
#pragma once

#include <ATen/core/Tensor.h>

namespace gallop::autograd {

// Frees the graph, unless Go has asked this thread's passes to retain theirs.
void backward(const at::Tensor& loss);

}  // namespace gallop::autograd
