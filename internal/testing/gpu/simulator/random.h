// The simulated GPUs' generators. Like CUDA's, each is a seed and an offset that moves when a
// kernel is launched, not when it runs.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace simulator {

const at::Generator& defaultGenerator(c10::DeviceIndex device);
at::Generator newGenerator(c10::DeviceIndex device);

// Returns the seed for one kernel's numbers, from `given` or else the device's default generator.
uint64_t drawSeed(const std::optional<at::Generator>& given, c10::Device device);

}  // namespace simulator
