#include "core/retry.h"

#include <ATen/Context.h>

#include "autograd/recompute.h"
#include "compat/devices.h"

namespace gallop::core {
namespace {

// The GPU generator that a random operator will draw from. A CPU generator's state is too large to
// copy at each call.
std::optional<at::Generator> gpu_generator_of(const torch::jit::Stack& arguments) {
  std::optional<at::Device> device;
  std::optional<at::Generator> generator;
  for (const c10::IValue& value : arguments) {
    if (value.isTensor() && !device) device = value.toTensor().device();
    if (value.isDevice()) device = value.toDevice();
    if (value.isGenerator()) generator = value.toGenerator();
  }
  // A GPU that is not there is for the operator to report.
  if (!generator && device && device->is_cuda() && at::hasCUDA() &&
      device->index() < compat::gpu_count()) {
    generator = at::globalContext().defaultGenerator(*device);
  }
  return generator && generator->device().is_cuda() ? generator : std::nullopt;
}

}  // namespace

Rewind::Rewind(bool random, const torch::jit::Stack& arguments)
    : random_(random), saved_(autograd::saved_in_region()) {
  if (random) generator_ = gpu_generator_of(arguments);
  if (!generator_) return;
  const std::lock_guard lock(generator_->mutex());
  offset_ = generator_->get_offset();
}

bool Rewind::operator()() {
  if (random_ && !generator_) return false;
  autograd::forget_saved_in_region(saved_);
  if (generator_) {
    const std::lock_guard lock(generator_->mutex());
    generator_->set_offset(offset_);
  }
  return true;
}

}  // namespace gallop::core
