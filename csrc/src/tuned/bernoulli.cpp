// Dropout's masks. libtorch draws them from its Mersenne Twister one virtual call at a time. This
// runs the same generator a block at a time, so masks and generator state stay PyTorch's own.
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "compat/generator.h"
#include "compat/kernels.h"
#include "core/binding.h"
#include "tuned/loops.h"
#include "tuned/overrides.h"
#include "tuned/twister.h"

namespace gallop::tuned {
namespace {

using at::Tensor;

constexpr int kWords = at::MERSENNE_STATE_N;
constexpr int kShift = at::MERSENNE_STATE_M;
constexpr int kDraws = 1024;  // at a time; each takes two words

// Replaces the state by its successor. The sequence is laid out in one line, and the loop has a
// fixed length, so that it becomes vector instructions.
GALLOP_VECTORIZED void vectorized_twist(uint32_t* state) {
  uint32_t line[2 * kWords];
  std::memcpy(line, state, sizeof(line) / 2);
  for (int i = 0; i < kWords; ++i) {
    const uint32_t mixed = (line[i] & at::UMASK) | (line[i + 1] & at::LMASK);
    line[kWords + i] = line[i + kShift] ^ (mixed >> 1) ^ (-(mixed & 1) & at::MATRIX_A);
  }
  std::memcpy(state, line + kWords, sizeof(line) / 2);
}

inline uint32_t temper(uint32_t y) {
  y ^= y >> 11;
  y ^= (y << 7) & 0x9d2c5680;
  y ^= (y << 15) & 0xefc60000;
  return y ^ (y >> 18);
}

// Writes `one` where the low 53 bits of a pair of words, high word first, are below the limit.
template <class Bits>
GALLOP_VECTORIZED void decide(const uint32_t* __restrict words, uint64_t limit, Bits one,
                              Bits* __restrict mask) {
  const uint32_t limit_high = limit >> 32, limit_low = limit;
  for (int i = 0; i < kDraws; ++i) {
    const uint32_t high = temper(words[2 * i]) & 0x1fffff, low = temper(words[2 * i + 1]);
    mask[i] = ((high < limit_high) | ((high == limit_high) & (low < limit_low))) ? one : 0;
  }
}

template <class Bits>
void fill(compat::TwisterWords& source, double p, Bits one, const Tensor& out) {
  const auto limit = static_cast<uint64_t>(std::ceil(std::ldexp(p, 53)));
  auto* target = static_cast<Bits*>(out.mutable_data_ptr());
  uint32_t words[2 * kDraws] = {};
  Bits mask[kDraws];
  for (int64_t left = out.numel(); left > 0; left -= kDraws) {
    const int count = std::min<int64_t>(left, kDraws);
    source.take(words, 2 * count, twist);
    decide(words, limit, one, mask);
    target = std::copy_n(mask, count, target);
  }
}

void draw(const Tensor& out, double p, const std::optional<at::Generator>& generator) {
  compat::TwisterWords source(generator);
  if (out.scalar_type() == at::kFloat) {
    fill<uint32_t>(source, p, 0x3f800000, out);
  } else {
    fill<uint16_t>(source, p, out.scalar_type() == at::kHalf ? 0x3c00 : 0x3f80, out);
  }
}

// Some builds of libtorch draw masks from MKL, which is fast already, and gives other ones.
bool draws_as_libtorch() {
  static const bool same = [] {
    Tensor stock = at::empty({kDraws}, at::kFloat), own = at::empty({kDraws}, at::kFloat);
    compat::stock_bernoulli(stock, 0.5, compat::new_cpu_generator(1));
    draw(own, 0.5, compat::new_cpu_generator(1));
    return own.equal(stock);
  }();
  return same;
}

Tensor& bernoulli(Tensor& self, double p, std::optional<at::Generator> generator) {
  const auto dtype = self.scalar_type();
  if (!enabled() || !(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf) ||
      self.numel() < kDraws || !self.is_non_overlapping_and_dense() || !(p >= 0 && p <= 1) ||
      !draws_as_libtorch()) {
    return compat::stock_bernoulli(self, p, std::move(generator));
  }
  draw(self, p, generator);  // in the order of memory, as libtorch does
  return self;
}

const Overrides kBernoulliKernels{
    [](torch::Library& aten) { aten.impl("bernoulli_.float", TORCH_FN(bernoulli)); }};

// Only tests call it: without it they could not tell that the kernel above is ever used.
const Definitions kBernoulliFunctions{[] { define("tuned.draws_masks", draws_as_libtorch); }};

}  // namespace

void twist(uint32_t* state) { vectorized_twist(state); }

}  // namespace gallop::tuned
