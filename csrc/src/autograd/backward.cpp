// Gradients: asking for them, computing them and reading them.
#include "autograd/backward.h"

#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <utility>

#include "core/binding.h"

namespace gallop::autograd {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Seeds = std::vector<std::optional<Tensor>>;

// A strategy's Backward takes just a loss, so the wish to retain its graph travels as a mode.
thread_local bool retaining = false;

struct RetainingGuard {
  ~RetainingGuard() { retaining = before; }

  const bool before = std::exchange(retaining, true);
};

// libtorch's C++ API, unlike Python's, takes any tensor as a gradient and trusts it later.
void set_grad(const Tensor& tensor, const std::optional<Tensor>& grad) {
  if (grad) {
    TORCH_CHECK(!grad->is_same(tensor), "a tensor cannot be its own gradient");
    TORCH_CHECK(grad->sizes() == tensor.sizes() && grad->scalar_type() == tensor.scalar_type() &&
                    grad->device() == tensor.device(),
                "the gradient is ", grad->scalar_type(), grad->sizes(), " on ", grad->device(),
                ", but the tensor is ", tensor.scalar_type(), tensor.sizes(), " on ",
                tensor.device());
  }
  tensor.mutable_grad() = grad.value_or(Tensor());
}

const Definitions kBackwardFunctions{[] {
  define("autograd.requires_grad", [](const Tensor& t) { return t.requires_grad(); });
  define("autograd.set_requires_grad", [](const Tensor& t, bool on) {
    TORCH_CHECK(!on || t.is_floating_point() || t.is_complex(),
                "only floating-point and complex tensors can require gradients, not ",
                t.scalar_type());
    t.requires_grad_(on);
  });
  define("autograd.grad_of", [](const Tensor& t) { return t.grad(); });
  define("autograd.set_grad", set_grad);
  define("autograd.clear_grads", [](const Tensors& tensors) {
    for (const Tensor& t : tensors) t.mutable_grad().reset();
  });
  define("autograd.backward", [](const Tensors& outputs, const Seeds& seeds,
                                 std::optional<bool> retain, bool create, const Tensors& inputs) {
    if (retaining) retain = true;
    torch::autograd::backward(outputs, core::undefined_for_none(seeds), retain, create, inputs);
  });
  define("autograd.retaining", [] { return std::make_shared<RetainingGuard>(); });
  define("autograd.grad", [](const Tensors& outputs, const Seeds& seeds, std::optional<bool> retain,
                             bool create, const Tensors& inputs, bool allow_unused) {
    return torch::autograd::grad(outputs, inputs, core::undefined_for_none(seeds), retain, create,
                                 allow_unused);
  });
}};

}  // namespace

Graph graph_of(const at::Tensor& loss) {
  Graph graph;
  std::vector<const torch::autograd::Node*> queue;
  const auto visit = [&](const torch::autograd::Edge& edge) {
    const auto* node = edge.function.get();
    if (node != nullptr && graph.insert(node).second) queue.push_back(node);
  };
  visit(compat::gradient_edge(loss));
  while (!queue.empty()) {
    const auto* node = queue.back();
    queue.pop_back();
    std::ranges::for_each(node->next_edges(), visit);
  }
  return graph;
}

void backward(const at::Tensor& loss) { torch::autograd::backward({loss}, {}, retaining); }

}  // namespace gallop::autograd
