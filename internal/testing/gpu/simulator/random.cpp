#include "random.h"

#include <ATen/EmptyTensor.h>

#include <cstring>
#include <mutex>

#include "streams.h"

namespace simulator {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({c10::kCUDA, device}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state_, "RNG state is wrong size");
    std::memcpy(&state_, bytes.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof state_}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof state_);
    return bytes.getIntrusivePtr();
  }

 private:
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

  struct State {
    uint64_t seed;
    uint64_t offset;
  };
  State state_{c10::default_rng_seed_val, 0};
};

// The finaliser of SplitMix64. The CPU's generator uses only the low half of a seed.
uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

}  // namespace

at::Generator newGenerator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(device);
}

const at::Generator& defaultGenerator(c10::DeviceIndex device) {
  static const auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (int index = 0; index < deviceCount(); ++index) all->push_back(newGenerator(index));
    return all;
  }();
  TORCH_CHECK(device < deviceCount(), "CUDA error: invalid device ordinal");
  return generators->at(device < 0 ? currentDevice() : device);
}

uint64_t drawSeed(const std::optional<at::Generator>& given, c10::Device device) {
  at::Generator generator = given && given->defined() ? *given : defaultGenerator(device.index());
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found '", generator.device().type(),
              "'");
  const std::lock_guard lock(generator.mutex());
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return scramble(scramble(generator.current_seed()) + offset);
}

}  // namespace simulator
