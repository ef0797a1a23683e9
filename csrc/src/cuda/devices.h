// The one question about a GPU that libtorch's device-neutral interfaces do not answer.
#pragma once

#include <c10/core/Device.h>

#include <string>

namespace gallop::cuda {

struct Identity {
  std::string name;
  std::string uuid;  // Equal in all processes that use this GPU, whatever index they see it at.
};

// Null if libtorch was built without CUDA. It is exported, so that a library which gives libtorch
// another CUDA device, as the tests' simulator does, can set it while it loads.
__attribute__((visibility("default"))) extern Identity (*identify)(c10::DeviceIndex);

}  // namespace gallop::cuda
