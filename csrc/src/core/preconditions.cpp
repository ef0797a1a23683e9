// Checks that libtorch's own operators lack, without which they crash or never return. Python has
// the same holes. torch/aten/sweep_test.go searches for more.
#include "core/preconditions.h"

#include <ATen/Context.h>

#include <cmath>
#include <limits>
#include <unordered_map>

#include "core/binding.h"

namespace gallop::core {
namespace {

using at::Tensor;

class Arguments {
 public:
  Arguments(const c10::FunctionSchema& schema, const std::vector<c10::IValue>& stack)
      : schema_(schema), stack_(stack) {}

  // Gives none for a name that this overload lacks.
  c10::IValue operator[](const char* name) const {
    const auto index = schema_.argumentIndexWithName(name);
    return index ? stack_[*index] : c10::IValue();
  }

 private:
  const c10::FunctionSchema& schema_;
  const std::vector<c10::IValue>& stack_;
};

void expect_shape(const char* name, const Tensor& tensor, at::IntArrayRef shape) {
  TORCH_CHECK(tensor.sizes() == shape, name, " has shape ", tensor.sizes(), ", not ", shape);
}

void batch_norm(const Arguments& args) {
  const int64_t channels = args["input"].toTensor().size(1);
  for (const char* name : {"weight", "bias", "running_mean", "running_var"}) {
    TORCH_CHECK(args[name].isNone() || args[name].toTensor().numel() == channels, name,
                " must have one element for each of the ", channels, " channels");
  }
  TORCH_CHECK(!args["training"].isBool() || args["training"].toBool() ||
                  (args["running_mean"].isTensor() && args["running_var"].isTensor()),
              "evaluation needs running_mean and running_var");
}

// Padding, which follows each row's length, may hold anything.
void ctc_loss(const Arguments& args) {
  const Tensor log_probs = args["log_probs"].toTensor();
  if (!log_probs.is_cpu()) return;  // reading the targets would wait for the device
  const auto longs = [](const Tensor& t) { return t.to(at::kCPU, at::kLong).contiguous(); };
  std::vector<int64_t> lengths;
  if (args["target_lengths"].isTensor()) {
    const Tensor list = longs(args["target_lengths"].toTensor());
    lengths.assign(list.const_data_ptr<int64_t>(), list.const_data_ptr<int64_t>() + list.numel());
  } else {
    lengths = args["target_lengths"].toIntVector();
  }
  const Tensor targets = longs(args["targets"].toTensor());
  const int64_t* labels = targets.const_data_ptr<int64_t>();
  const int64_t classes = log_probs.size(-1);
  int64_t start = 0;
  for (const int64_t length : lengths) {
    if (length < 0 || length > targets.numel() - start) return;  // libtorch says so itself
    for (int64_t i = start; i < start + length; ++i) {
      TORCH_CHECK(labels[i] >= 0 && labels[i] < classes, "target ", labels[i],
                  " is not one of the ", classes, " classes");
    }
    start += targets.dim() == 2 ? targets.size(1) : length;
  }
}

void packed_sequence(const Arguments& args) {
  if (args["batch_sizes"].isNone()) return;
  const Tensor sizes = args["batch_sizes"].toTensor();
  TORCH_CHECK(sizes.is_cpu() && sizes.dim() == 1 && sizes.numel() > 0,
              "batch_sizes must be a CPU vector that is not empty");
}

// PyTorch makes these checks in nn.LSTM, and oneDNN trusts them.
void lstm(const Arguments& args) {
  if (args["input"].isNone()) return packed_sequence(args);
  const Tensor input = args["input"].toTensor();
  const auto state = args["hx"].toTensorVector();
  const auto params = args["params"].toTensorVector();
  TORCH_CHECK(input.dim() == 3 && state.size() == 2,
              "the input must have 3 dimensions, and hx must be 2 tensors");
  const int64_t directions = args["bidirectional"].toBool() ? 2 : 1;
  const int64_t batch = input.size(args["batch_first"].toBool() ? 0 : 1);
  const int64_t cells = state[0].size(0), output = state[0].size(-1), hidden = state[1].size(-1);
  TORCH_CHECK(cells % directions == 0 && cells / directions == args["num_layers"].toInt(),
              "hx must have one row for each layer and direction");
  expect_shape("hx[0]", state[0], {cells, batch, output});
  expect_shape("hx[1]", state[1], {cells, batch, hidden});
  size_t next = 0;
  const auto expect = [&](const char* name, at::IntArrayRef shape) {
    TORCH_CHECK(next < params.size(), "params has too few tensors");
    expect_shape(name, params[next++], shape);
  };
  for (int64_t cell = 0; cell < cells; ++cell) {
    expect("weight_ih", {4 * hidden, cell < directions ? input.size(2) : directions * output});
    expect("weight_hh", {4 * hidden, output});
    if (args["has_biases"].toBool()) {
      expect("bias_ih", {4 * hidden});
      expect("bias_hh", {4 * hidden});
    }
    if (output != hidden) expect("weight_hr", {output, hidden});
  }
  TORCH_CHECK(next == params.size(), "params has too many tensors");
}

void attention(const Arguments& args) {
  if (!args["enable_gqa"].toBool()) return;
  TORCH_CHECK(args["key"].toTensor().size(-3) > 0 && args["value"].toTensor().size(-3) > 0,
              "key and value need at least one head");
}

void ldl_solve(const Arguments& args) {
  const Tensor factors = args["LD"].toTensor(), b = args["B"].toTensor();
  for (int64_t dim = -3; dim >= -b.dim(); --dim) {
    TORCH_CHECK(b.size(dim) == 1 || (dim >= -factors.dim() && factors.size(dim) != 1),
                "B has more batches than LD: expand LD and pivots to match it");
  }
}

void packed_weight(const Arguments& args) {
  const Tensor weight = args["input"].toTensor();
  TORCH_CHECK(weight.dim() == 2 && weight.numel() > 0, "the weight must be a matrix with elements");
}

void matrix_power(const Arguments& args) {
  TORCH_CHECK(args["n"].toInt() != std::numeric_limits<int64_t>::min(), "n is out of range");
}

void pdist(const Arguments& args) {
  const Tensor points = args["self"].toTensor();
  TORCH_CHECK(!points.requires_grad() || points.size(0) > 0,
              "the gradient needs at least one point");
}

void random_from(const Arguments& args) {
  TORCH_CHECK(args["from"].isNone() || args["from"].toInt() != std::numeric_limits<int64_t>::max(),
              "from is out of range");
}

void range(const Arguments& args) {
  if (args["step"].isNone() || args["dtype"].isNone()) return;
  TORCH_CHECK(!c10::isIntegralType(args["dtype"].toScalarType(), /*includeBool=*/true) ||
                  std::abs(args["step"].toScalar().toDouble()) >= 1,
              "the step of an integer range must be at least 1 in size");
}

// A sparse tensor with an index out of range would corrupt memory at its first use.
const Definitions kPreconditionsFunctions{
    [] { at::globalContext().setCheckSparseTensorInvariants(true); }};

}  // namespace

Precondition precondition_of(const c10::FunctionSchema& schema) {
  static const std::unordered_map<std::string, void (*)(const Arguments&)> checks{
      {"aten::batch_norm_update_stats", batch_norm},
      {"aten::ctc_loss", ctc_loss},
      {"aten::fbgemm_linear_quantize_weight", packed_weight},
      {"aten::fbgemm_pack_gemm_matrix_fp16", packed_weight},
      {"aten::gru", packed_sequence},
      {"aten::linalg_ldl_solve", ldl_solve},
      {"aten::linalg_matrix_power", matrix_power},
      {"aten::lstm", lstm},
      {"aten::matrix_power", matrix_power},
      {"aten::native_batch_norm", batch_norm},
      {"aten::pdist", pdist},
      {"aten::random", random_from},
      {"aten::random_", random_from},
      {"aten::range", range},
      {"aten::rnn_relu", packed_sequence},
      {"aten::rnn_tanh", packed_sequence},
      {"aten::scaled_dot_product_attention", attention},
  };
  const auto found = checks.find(schema.name());
  if (found == checks.end()) return nullptr;
  return [check = found->second, schema](const std::vector<c10::IValue>& stack) {
    check({schema, stack});
  };
}

}  // namespace gallop::core
