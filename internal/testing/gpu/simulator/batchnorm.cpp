// The operators of synchronised batch normalisation, which libtorch has only for CUDA.
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

namespace simulator {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

bool has(const Optional& t) { return t && t->defined(); }

Tensor widened(const Tensor& x) { return x.to(at::toOpMathType(x.scalar_type())); }

std::vector<int64_t> allButChannels(const Tensor& x) {
  std::vector<int64_t> dims{0};
  for (int64_t dim = 2; dim < x.dim(); ++dim) dims.push_back(dim);
  return dims;
}

// Shapes one value a channel so that it broadcasts against `x`.
Tensor over(const Tensor& x, const Tensor& per_channel) {
  std::vector<int64_t> shape(x.dim(), 1);
  shape[1] = -1;
  return per_channel.reshape(shape);
}

std::tuple<Tensor, Tensor> statistics(const Tensor& x, double eps) {
  const Tensor variance = widened(x).var(allButChannels(x), /*unbiased=*/false);
  return {widened(x).mean(allButChannels(x)), (variance + eps).rsqrt()};
}

// Merges the ranks one by one, as CUDA's kernel does. So it too gives NaN for an invstd of zero, or
// if the first rank has no samples.
std::tuple<Tensor, Tensor> mergeStatistics(const Tensor&, const Tensor& means,
                                           const Tensor& invstds, const Optional& running_mean,
                                           const Optional& running_var, double momentum, double eps,
                                           const Tensor& counts) {
  Tensor mean = at::zeros_like(means[0]);
  Tensor squares = at::zeros_like(mean);
  Tensor total = at::zeros_like(counts[0]);
  for (int64_t rank = 0; rank < means.size(0); ++rank) {
    const Tensor share = counts[rank] / (total + counts[rank]);
    const Tensor offset = means[rank] - mean;
    squares =
        squares + (invstds[rank].pow(-2) - eps) * counts[rank] + offset * offset * total * share;
    mean = mean + offset * share;
    total = total + counts[rank];
  }
  if (has(running_mean)) running_mean->mul_(1 - momentum).add_(mean, momentum);
  if (has(running_var)) running_var->mul_(1 - momentum).add_(squares / (total - 1), momentum);
  return {mean, (squares / total + eps).rsqrt()};
}

Tensor normalize(const Tensor& x, const Optional& weight, const Optional& bias, const Tensor& mean,
                 const Tensor& invstd, double) {
  Tensor y = (x - over(x, mean)) * over(x, invstd);
  if (has(weight)) y = y * over(x, *weight);
  if (has(bias)) y = y + over(x, *bias);
  return y.to(x.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> sumGradients(const Tensor& dy, const Tensor& x,
                                                        const Tensor& mean, const Tensor& invstd,
                                                        const Optional&, bool, bool wants_weight,
                                                        bool wants_bias) {
  const Tensor sum = widened(dy).sum(allButChannels(x));
  const Tensor moment = (dy * (x - over(x, mean))).sum(allButChannels(x));
  return {sum, moment, wants_weight ? moment * invstd : Tensor(),
          wants_bias ? sum.clone() : Tensor()};
}

Tensor inputGradient(const Tensor& dy, const Tensor& x, const Tensor& mean, const Tensor& invstd,
                     const Optional& weight, const Tensor& sum, const Tensor& moment,
                     const Tensor& counts) {
  const Tensor total = counts.sum();
  const Tensor along_x = (x - over(x, mean)) * over(x, invstd * invstd * moment / total);
  const Tensor scale = has(weight) ? invstd * *weight : invstd;
  return ((dy - over(x, sum / total) - along_x) * over(x, scale)).to(x.scalar_type());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("batch_norm_stats", statistics);
  m.impl("batch_norm_gather_stats_with_counts", mergeStatistics);
  m.impl("batch_norm_elemt", normalize);
  m.impl("batch_norm_backward_reduce", sumGradients);
  m.impl("batch_norm_backward_elemt", inputGradient);
}

}  // namespace simulator
