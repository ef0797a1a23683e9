// The fused cells that recurrent layers use on CUDA when there is no cuDNN. They are made of
// differentiable operators, and so take the place of autograd's kernels too.
#include <ATen/TensorOperators.h>
#include <torch/library.h>

namespace simulator {
namespace {

using at::Tensor;
using Bias = const std::optional<Tensor>&;

Tensor biased(const Tensor& gates, Bias bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

// The last result of each is the real kernel's workspace.
std::tuple<Tensor, Tensor> gruCell(const Tensor& input_gates, const Tensor& hidden_gates,
                                   const Tensor& state, Bias input_bias, Bias hidden_bias) {
  const auto in = biased(input_gates, input_bias).chunk(3, 1);
  const auto hidden = biased(hidden_gates, hidden_bias).chunk(3, 1);
  const Tensor reset = (in[0] + hidden[0]).sigmoid();
  const Tensor update = (in[1] + hidden[1]).sigmoid();
  const Tensor candidate = (in[2] + reset * hidden[2]).tanh();
  return {candidate + update * (state - candidate), Tensor()};
}

std::tuple<Tensor, Tensor, Tensor> lstmCell(const Tensor& input_gates, const Tensor& hidden_gates,
                                            const Tensor& cell, Bias input_bias, Bias hidden_bias) {
  const auto gates =
      (biased(input_gates, input_bias) + biased(hidden_gates, hidden_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, Tensor()};
}

void registerCells(torch::Library& m) {
  m.impl("_thnn_fused_gru_cell", gruCell);
  m.impl("_thnn_fused_lstm_cell", lstmCell);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, m) { registerCells(m); }
TORCH_LIBRARY_IMPL(aten, CUDA, m) { registerCells(m); }

}  // namespace simulator
