// Dropout's masks. libtorch draws them from its Mersenne Twister one virtual call at a time. This
// runs the same generator a block at a time, so masks and generator state stay PyTorch's own.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/bernoulli_native.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>

#include "binding.h"
#include "loops.h"
#include "tuned.h"

namespace gallop::tuned {
namespace {

using at::Tensor;

constexpr int kWords = at::MERSENNE_STATE_N;
constexpr int kShift = at::MERSENNE_STATE_M;
constexpr int kDraws = 1024;  // at a time; each takes two words

// Replaces the state by its successor. The sequence is laid out in one line, and the loop has a
// fixed length, so that it becomes vector instructions.
GALLOP_VECTORIZED void twist(uint32_t* state) {
  uint32_t line[2 * kWords];
  std::memcpy(line, state, sizeof(line) / 2);
  for (int i = 0; i < kWords; ++i) {
    const uint32_t mixed = (line[i] & at::UMASK) | (line[i + 1] & at::LMASK);
    line[kWords + i] = line[i + kShift] ^ (mixed >> 1) ^ (-(mixed & 1) & at::MATRIX_A);
  }
  std::memcpy(state, line + kWords, sizeof(line) / 2);
}

// Takes the generator's next words, before tempering.
void take(at::mt19937_data_pod& mt, uint32_t* words, int count) {
  while (count > 0) {
    if (mt.left_ <= 1 || mt.next_ >= kWords) {
      twist(mt.state_.data());
      mt.left_ = kWords + 1;
      mt.next_ = 0;
    }
    const int taken = std::min({count, mt.left_ - 1, kWords - static_cast<int>(mt.next_)});
    words = std::copy_n(mt.state_.data() + mt.next_, taken, words);
    mt.next_ += taken;
    mt.left_ -= taken;
    count -= taken;
  }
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
void fill(at::mt19937_data_pod& mt, double p, Bits one, const Tensor& out) {
  const auto limit = static_cast<uint64_t>(std::ceil(std::ldexp(p, 53)));
  auto* target = static_cast<Bits*>(out.mutable_data_ptr());
  uint32_t words[2 * kDraws] = {};
  Bits mask[kDraws];
  for (int64_t left = out.numel(); left > 0; left -= kDraws) {
    const int count = std::min<int64_t>(left, kDraws);
    take(mt, words, 2 * count);
    decide(words, limit, one, mask);
    target = std::copy_n(mask, count, target);
  }
}

void draw(const Tensor& out, double p, const std::optional<at::Generator>& generator) {
  auto* source = at::get_generator_or_default<at::CPUGeneratorImpl>(
      generator, at::detail::getDefaultCPUGenerator());
  const std::lock_guard lock(source->mutex_);
  at::mt19937 engine = source->engine();
  at::mt19937_data_pod mt = engine.data();
  if (out.scalar_type() == at::kFloat) {
    fill<uint32_t>(mt, p, 0x3f800000, out);
  } else {
    fill<uint16_t>(mt, p, out.scalar_type() == at::kHalf ? 0x3c00 : 0x3f80, out);
  }
  engine.set_data(mt);
  source->set_engine(engine);
}

// Some builds of libtorch draw masks from MKL, which is fast already, and gives other ones.
bool draws_as_libtorch() {
  static const bool same = [] {
    Tensor stock = at::empty({kDraws}, at::kFloat), own = at::empty({kDraws}, at::kFloat);
    at::native::bernoulli_(stock, 0.5, at::detail::createCPUGenerator(1));
    draw(own, 0.5, at::detail::createCPUGenerator(1));
    return own.equal(stock);
  }();
  return same;
}

Tensor& bernoulli(Tensor& self, double p, std::optional<at::Generator> generator) {
  const auto dtype = self.scalar_type();
  if (!enabled() || !(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf) ||
      self.numel() < kDraws || !self.is_non_overlapping_and_dense() || !(p >= 0 && p <= 1) ||
      !draws_as_libtorch()) {
    return at::native::bernoulli_(self, p, std::move(generator));
  }
  draw(self, p, generator);  // in the order of memory, as libtorch does
  return self;
}

const Overrides kBernoulliKernels{
    [](torch::Library& aten) { aten.impl("bernoulli_.float", TORCH_FN(bernoulli)); }};

const Definitions kTunedBernoulliFunctions{
    [] { define("tuned.draws_masks", [] { return draws_as_libtorch(); }); }};

}  // namespace
}  // namespace gallop::tuned
