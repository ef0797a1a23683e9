// The CPU's random generator, a Mersenne Twister.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <mutex>
#include <optional>

namespace gallop::compat {

inline at::Generator new_cpu_generator(uint64_t seed) {
  return at::detail::createCPUGenerator(seed);
}

// Draws raw words from a generator, or from the default one, which stays locked while this lives.
// It works on a copy of the engine's state, and relies on how the engine counts its place there.
class TwisterWords {
 public:
  explicit TwisterWords(const std::optional<at::Generator>& generator)
      : source_(at::get_generator_or_default<at::CPUGeneratorImpl>(
            generator, at::detail::getDefaultCPUGenerator())),
        lock_(source_->mutex_),
        engine_(source_->engine()),
        data_(engine_.data()) {}
  ~TwisterWords() {
    engine_.set_data(data_);
    source_->set_engine(engine_);
  }

  // Takes the next words, before tempering. `twist` replaces a state by its successor.
  void take(uint32_t* words, int64_t count, void (*twist)(uint32_t* state)) {
    constexpr int kWords = at::MERSENNE_STATE_N;
    while (count > 0) {
      if (data_.left_ <= 1 || data_.next_ >= kWords) {
        twist(data_.state_.data());
        data_.left_ = kWords + 1;
        data_.next_ = 0;
      }
      const auto taken = std::min<int64_t>({count, data_.left_ - 1, kWords - data_.next_});
      if (words != nullptr) words = std::copy_n(data_.state_.data() + data_.next_, taken, words);
      data_.next_ += taken;
      data_.left_ -= taken;
      count -= taken;
    }
  }

  void skip(int64_t count, void (*twist)(uint32_t* state)) { take(nullptr, count, twist); }

 private:
  at::CPUGeneratorImpl* const source_;
  const std::lock_guard<std::mutex> lock_;
  at::mt19937 engine_;
  at::mt19937_data_pod data_;
};

}  // namespace gallop::compat
