// The backward pass of a loss, for the parts of the shim that do work around it.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_set>

#include "compat/graph.h"

namespace gallop::autograd {

using Graph = std::unordered_set<const torch::autograd::Node*>;

// Returns the nodes that a pass from `loss` will run.
Graph graph_of(const at::Tensor& loss);

// Frees the graph, unless Go has asked this thread's passes to retain theirs.
void backward(const at::Tensor& loss);

}  // namespace gallop::autograd
