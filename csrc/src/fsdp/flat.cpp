#include "fsdp/flat.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>

#include <algorithm>

#include "compat/storage.h"
#include "lazy/deferred.h"

namespace gallop::fsdp {
namespace {

// In elements. Kernels choose their path, and so their rounding, by a weight's alignment.
constexpr int64_t kAlignment = 64;

int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

}  // namespace

Flat::Flat(std::string name, size_t unit, const std::vector<std::string>& names,
           const Tensors& parameters, int rank, int ranks, at::Device home)
    : name(std::move(name)), unit(unit) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    members.push_back({names[i], parameters[i], length, 0, 0, {}});
    length += round_up(parameters[i].numel(), kAlignment);
  }
  // Shards are aligned too. The ranks of a tensor group may cut a weight that they all have at
  // different places, and must still round its steps alike.
  length = round_up(std::max<int64_t>(length, 1), ranks * kAlignment);
  const int64_t each = length / ranks;
  first = each * rank;
  const auto options = at::dtype(parameters[0].scalar_type()).device(home);
  const bool deferred = std::ranges::any_of(parameters, lazy::is_deferred);
  chunk = deferred ? lazy::deferred_empty(each, options) : at::empty({each}, options);
  chunk.zero_();
  for (Member& m : members) {
    const int64_t count = m.parameter.numel();
    m.begin = std::clamp<int64_t>(first - m.offset, 0, count);
    m.end = std::clamp<int64_t>(first + each - m.offset, 0, count);
    if (m.begin == m.end) continue;
    m.shard = place_of_shard(m, chunk).variable_data();
    lazy::assign(m.shard, m.parameter.detach().view(-1).slice(0, m.begin, m.end));
    m.shard.requires_grad_(m.shard.is_floating_point() || m.shard.is_complex());
  }
}

at::Tensor Flat::place_of(const Member& m, const at::Tensor& whole) const {
  return whole.narrow(0, m.offset, m.parameter.numel()).view(m.parameter.sizes());
}

at::Tensor Flat::place_of_shard(const Member& m, const at::Tensor& part) const {
  return part.narrow(0, m.offset + m.begin - first, m.end - m.begin);
}

void Flat::keep_own_chunk() {
  const c10::NoGradGuard no_grad;
  chunk.copy_(copies[0].state->memory.narrow(0, first, chunk.numel()));
}

void Flat::take_gradient(Member& m, const at::Tensor& factor, at::Device device) {
  at::Tensor grad = std::exchange(m.parameter.mutable_grad(), {});
  if (!grad.defined()) return;
  grad = grad.is_sparse() ? grad.to_dense() : grad.detach();
  if (!gradients.defined()) gradients = at::empty({length}, chunk.options().device(device));
  at::Tensor place = place_of(m, gradients);
  if (std::exchange(m.arrived, true)) {
    place.add_(grad * factor);
  } else {
    at::mul_out(place, grad, factor);
  }
  m.used = true;
}

at::Tensor Flat::release_gradients(at::Device device) {
  if (!gradients.defined()) gradients = at::empty({length}, chunk.options().device(device));
  // The padding is never read, but left as it is it might hold denormal numbers, which are slow.
  int64_t filled = 0;
  for (Member& m : members) {
    if (!std::exchange(m.arrived, false)) continue;
    if (filled < m.offset) gradients.slice(0, filled, m.offset).zero_();
    filled = m.offset + m.parameter.numel();
  }
  if (filled < length) gradients.slice(0, filled).zero_();
  return std::exchange(gradients, {});
}

void Flat::absorb(const at::Tensor& part) {
  for (Member& m : members) {
    if (!m.shard.defined()) continue;
    at::Tensor& grad = m.shard.mutable_grad();
    const at::Tensor sum = place_of_shard(m, part);
    if (grad.defined()) sum.add_(grad);
    if (!reduced) m.had_gradient = grad.defined();
    grad = sum;
  }
  reduced = true;
}

}  // namespace gallop::fsdp
