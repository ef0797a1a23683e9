// The nodes of autograd's graph that stand behind a tensor.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace gallop::compat {

// A std::shared_ptr in older versions, and a c10::intrusive_ptr in newer ones.
using NodePtr = decltype(torch::autograd::Edge::function);

// Where a backward pass from `tensor` begins: its grad_fn, or a leaf's accumulator.
inline torch::autograd::Edge gradient_edge(const at::Tensor& tensor) {
  return torch::autograd::impl::gradient_edge(tensor);
}

// The node that adds to a leaf's gradient. The leaf holds it weakly, so it and its hooks last only
// while someone else holds it.
inline NodePtr grad_accumulator(const at::Tensor& leaf) {
  return torch::autograd::impl::grad_accumulator(leaf);
}

// The hooks that see a tensor's gradient: its grad_fn has them, and a leaf has its own.
inline auto& gradient_hooks(const at::Tensor& tensor) {
  const auto& node = tensor.grad_fn();
  return node ? node->tensor_pre_hooks() : torch::autograd::impl::hooks(tensor);
}

}  // namespace gallop::compat
