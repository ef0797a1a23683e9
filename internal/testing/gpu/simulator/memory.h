// The simulated GPUs' memory, and pinned host memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

namespace simulator {

// It allocates on the current device and stream. Fresh memory holds NaN, and so does freed memory
// from the moment that its own stream could reuse it, unless recordStream has told of the others.
c10::DeviceAllocator& deviceAllocator();
c10::Allocator& pinnedAllocator();
bool isPinned(const void* address);

// Sets how many bytes each GPU has, and returns how many it had.
int64_t exchangeMemoryLimit(int64_t bytes);

// Returns a CPU tensor over a CUDA tensor's memory, for a task on `stream`. It keeps the memory
// valid, but does not count as a use of the GPU's.
at::Tensor hostView(const at::Tensor& tensor, c10::Stream stream);

}  // namespace simulator
