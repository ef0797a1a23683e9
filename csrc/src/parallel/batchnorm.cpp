// Batch normalisation with the statistics of all ranks' samples: one exchange each way.
#include "tuned/batchnorm.h"

#include <ATen/ATen.h>
#include <ATen/Dispatch.h>
#include <torch/csrc/autograd/custom_function.h>

#include "compat/storage.h"
#include "compat/tensors.h"
#include "core/binding.h"
#include "dist/communicator.h"

namespace gallop::parallel {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr std::string_view kStatistics = "SyncBatchNorm statistics";
constexpr std::string_view kGradients = "SyncBatchNorm gradients";

// Returns [ranks, ...]. Gathering, unlike reducing, cannot be mistaken for a gradient bucket by a
// rank that is out of step, even with checks off.
Tensor all_gather(dist::Communicator& group, std::string_view purpose, const Tensor& part) {
  std::vector<int64_t> shape = part.sizes().vec();
  shape.insert(shape.begin(), group.size());
  const Tensor whole = at::empty(shape, part.options());
  group.run(group.update_request(purpose, GALLOP_ALL_GATHER_INTO, {whole, part}));
  return whole;
}

Optional in_math(const Optional& t, const Tensor& input) {
  return t && t->defined() ? Optional(t->to(at::toOpMathType(input.scalar_type()))) : std::nullopt;
}

// The kernels read memory directly, so it must hold the values: some tensors are zero or negated by
// a flag alone.
Tensor dense(const Tensor& t, at::MemoryFormat format) {
  return compat::is_zero_tensor(t) || t.is_neg() ? t.clone(format) : t.contiguous(format);
}

struct Layer : torch::CustomClassHolder {
  std::shared_ptr<dist::Communicator> group;
  Optional running_mean, running_var;
  double momentum = 0, eps = 0;
};

// What forward leaves for backward. `counts` is the total on CPU, and each rank's on CUDA.
struct Normalized {
  Tensor output, mean, invstd, counts;
};

Normalized forward_on_cpu(const Layer& layer, const Tensor& x, const Optional& weight,
                          const Optional& bias) {
  const int64_t channels = x.size(1);
  const Tensor mine = at::zeros({2 * channels + 1}, at::kDouble);
  if (x.numel() > 0) {
    double* out = mine.mutable_data_ptr<double>();
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kBFloat16, at::kHalf, x.scalar_type(), "SyncBatchNorm",
                                    [&] { tuned::moments<scalar_t>(x, out, out + channels); });
    out[2 * channels] = static_cast<double>(x.numel() / channels);
  }
  const Tensor gathered = all_gather(*layer.group, kStatistics, mine);
  const auto all = gathered.accessor<double, 2>();

  double total = 0;
  for (int64_t r = 0; r < all.size(0); ++r) total += all[r][2 * channels];
  TORCH_CHECK(total != 1, "expected more than 1 value a channel, over all ranks, when training");
  const Tensor merged = at::zeros({3, channels}, at::kDouble);
  auto m = merged.accessor<double, 2>();
  for (int64_t c = 0; c < channels && total > 0; ++c) {
    for (int64_t r = 0; r < all.size(0); ++r) m[0][c] += all[r][c] * all[r][2 * channels] / total;
    for (int64_t r = 0; r < all.size(0); ++r) {
      const double offset = all[r][c] - m[0][c];
      m[1][c] += (all[r][channels + c] + all[r][2 * channels] * offset * offset) / total;
    }
    m[2][c] = 1 / std::sqrt(m[1][c] + layer.eps);
  }
  const std::vector<Tensor> stats = in_math(merged, x)->unbind();
  if (layer.running_mean && layer.running_var && total > 0) {
    layer.running_mean->mul_(1 - layer.momentum).add_(stats[0], layer.momentum);
    layer.running_var->mul_(1 - layer.momentum)
        .add_(stats[1], layer.momentum * total / (total - 1));
  }
  const Tensor output =
      x.numel() == 0 ? at::empty_like(x)
                     : std::get<0>(at::native_batch_norm(x, in_math(weight, x), in_math(bias, x),
                                                         stats[0], stats[1], false, 0, layer.eps));
  return {output, stats[0], stats[2], at::scalar_tensor(total, at::kDouble)};
}

variable_list backward_on_cpu(dist::Communicator& group, const Tensor& dy, const Tensor& x,
                              const Optional& weight, const Normalized& saved, bool wants_input) {
  Tensor dx, dw, db;
  const Tensor scale = in_math(weight, x).value_or(at::ones_like(saved.mean));
  if (x.numel() == 0) {
    dw = at::zeros_like(scale);
    db = at::zeros_like(scale);
  } else {
    std::tie(dx, dw, db) = at::native_batch_norm_backward(
        dy, x, scale, {}, {}, saved.mean, saved.invstd, true, 0, {false, true, true});
  }
  if (!wants_input) return {Tensor(), dw, db};

  const Tensor means = all_gather(group, kGradients, at::stack({dw, db})).sum(0).div_(saved.counts);
  const Tensor a = scale * saved.invstd;
  const Tensor terms = at::stack({a, -a * saved.invstd * means[0], saved.mean, -a * means[1]});
  dx = at::empty_like(x);
  if (x.numel() > 0) {
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kBFloat16, at::kHalf, x.scalar_type(), "SyncBatchNorm",
                                    [&] { tuned::input_gradient<scalar_t>(dx, dy, x, terms); });
  }
  return {dx, dw, db};
}

Normalized forward_on_cuda(const Layer& layer, const Tensor& x, const Optional& weight,
                           const Optional& bias) {
  const int64_t channels = x.size(1);
  const auto options = x.options().dtype(at::toOpMathType(x.scalar_type()));
  Tensor mine;
  if (x.numel() == 0) {
    mine = at::zeros({2 * channels + 1}, options);
    mine.narrow(0, channels, channels).fill_(1);  // The kernel divides by each invstd.
  } else {
    const auto [mean, invstd] = at::batch_norm_stats(x, layer.eps);
    mine = at::cat({mean, invstd, at::full({1}, x.numel() / channels, options)});
  }
  Tensor all = all_gather(*layer.group, kStatistics, mine);
  // The kernel also divides by the count so far, so ranks without samples go last. To leave them
  // out, as PyTorch does, the host would have to wait for the counts.
  all =
      all.index_select(0, all.select(1, 2 * channels).eq(0).to(at::kByte).argsort(true, 0, false));
  const Tensor counts = all.select(1, 2 * channels).contiguous();
  // A rank without samples does wait, since the running statistics must stay if no rank has any.
  if (x.numel() == 0 && !counts[0].is_nonzero()) {
    const Tensor zeros = at::zeros({channels}, options);
    return {at::empty_like(x), zeros, zeros, counts.to(at::kInt)};
  }
  const auto [mean, invstd] = at::batch_norm_gather_stats_with_counts(
      x, all.narrow(1, 0, channels).contiguous(), all.narrow(1, channels, channels).contiguous(),
      layer.running_mean, layer.running_var, layer.momentum, layer.eps,
      layer.running_mean ? counts.to(layer.running_mean->dtype()) : counts);
  const Tensor output = x.numel() == 0
                            ? at::empty_like(x)
                            : at::batch_norm_elemt(x, weight, bias, mean, invstd, layer.eps);
  return {output, mean, invstd, counts.to(at::kInt)};
}

variable_list backward_on_cuda(dist::Communicator& group, const Tensor& dy, const Tensor& x,
                               const Optional& weight, const Normalized& saved, bool wants_input) {
  if (x.numel() == 0) {
    const Tensor zeros = at::zeros_like(saved.mean);
    if (wants_input) all_gather(group, kGradients, at::stack({zeros, zeros}));
    return {at::empty_like(x), zeros, zeros.clone()};
  }
  const auto [sum_dy, sum_dy_xmu, dw, db] = at::batch_norm_backward_reduce(
      dy, x, saved.mean, saved.invstd, weight, wants_input, weight.has_value(), weight.has_value());
  if (!wants_input) return {Tensor(), dw, db};
  const Tensor sums = all_gather(group, kGradients, at::stack({sum_dy, sum_dy_xmu})).sum(0);
  return {at::batch_norm_backward_elemt(dy, x, saved.mean, saved.invstd, in_math(weight, x),
                                        sums[0], sums[1], saved.counts),
          dw, db};
}

struct SyncBatchNorm : torch::autograd::Function<SyncBatchNorm> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Optional& weight,
                        const Optional& bias, const c10::intrusive_ptr<Layer>& layer) {
    const Normalized n = (x.is_cpu() ? forward_on_cpu : forward_on_cuda)(*layer, x, weight, bias);
    context->save_for_backward({x, weight.value_or(Tensor()), n.mean, n.invstd, n.counts});
    context->saved_data["layer"] = c10::IValue::make_capsule(layer);
    context->saved_data["wants_input"] = x.requires_grad();
    context->saved_data["has_bias"] = bias.has_value();
    return n.output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    TORCH_CHECK(!at::GradMode::is_enabled(),
                "SyncBatchNorm has no second derivative; set LocalBatchNorm in ddp.Config");
    const variable_list saved = context->get_saved_variables();
    const auto layer =
        c10::static_intrusive_pointer_cast<Layer>(context->saved_data["layer"].toCapsule());
    const Tensor x = dense(saved[0], saved[0].suggest_memory_format());
    const Optional weight = saved[1].defined() ? Optional(saved[1]) : std::nullopt;
    variable_list out = (x.is_cpu() ? backward_on_cpu : backward_on_cuda)(
        *layer->group, dense(grads[0], x.suggest_memory_format()), x, weight,
        {Tensor(), saved[2], saved[3], saved[4]}, context->saved_data["wants_input"].toBool());
    return {out[0], weight ? out[1] : Tensor(),
            context->saved_data["has_bias"].toBool() ? out[2] : Tensor(), Tensor()};
  }
};

// The kernels trust these.
void check(const Tensor& x, std::initializer_list<Optional> per_channel) {
  TORCH_CHECK(x.is_cpu() || x.is_cuda(), "SyncBatchNorm does not run on ", x.device(),
              "; set LocalBatchNorm in ddp.Config");
  TORCH_CHECK(x.layout() == at::kStrided && !x.is_nested() && x.is_floating_point() &&
                  x.dim() >= 2 && x.size(1) > 0,
              "expected dense floating-point input of shape [batch, channels, ...]");
  for (const Optional& t : per_channel) {
    TORCH_CHECK(!t || (t->dim() == 1 && t->size(0) == x.size(1) && t->device() == x.device()),
                "the input has ", x.size(1), " channels on ", x.device(), ", but the layer has ",
                t->sizes(), " on ", t->device());
  }
}

// The kernels read memory directly, which a sharded or parametrised weight does not have.
std::optional<Tensor> in_memory(const std::optional<Tensor>& weight) {
  return weight && compat::has_lazy_key(*weight) ? weight->clone() : weight;
}

const Definitions kBatchnormFunctions{[] {
  define("ddp.batch_norm", [](std::shared_ptr<dist::Communicator> group, const Tensor& x,
                              const Optional& weight, const Optional& bias, Optional running_mean,
                              Optional running_var, double momentum, double eps) {
    check(x, {weight, bias, running_mean, running_var});
    const auto layer = c10::make_intrusive<Layer>();
    layer->group = std::move(group);
    // As in the stock kernel, an update leaves the versions alone.
    if (running_mean) layer->running_mean = running_mean->variable_data();
    if (running_var) layer->running_var = running_var->variable_data();
    layer->momentum = momentum;
    layer->eps = eps;
    return SyncBatchNorm::apply(dense(x, x.suggest_memory_format()), in_memory(weight),
                                in_memory(bias), layer);
  });
}};

}  // namespace
}  // namespace gallop::parallel
