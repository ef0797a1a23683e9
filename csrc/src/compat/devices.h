// GPUs and streams, through the hooks by which libtorch's CPU library calls its CUDA library. They
// need none of CUDA's headers, and the tests' simulator can provide them.
#pragma once

#include <ATen/Context.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace gallop::compat {

// BACKEND_DEFAULT, which 2.16 calls TIMING.
constexpr c10::EventFlag kTimedEvent{1};

inline bool built_with_cuda() { return at::detail::getCUDAHooks().isBuilt(); }

// It does not start CUDA, and is 0 without a driver.
inline int gpu_count() { return at::hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0; }

// The table behind c10::DeviceGuard and c10::Stream. It throws if libtorch lacks CUDA.
inline const auto& cuda_runtime() { return *c10::impl::getDeviceGuardImpl(c10::kCUDA); }

// These two are the calling thread's.
inline c10::Device current_gpu() { return cuda_runtime().getDevice(); }
inline c10::Stream current_stream(c10::Device gpu) { return cuda_runtime().getStream(gpu); }

inline c10::Stream pooled_stream(c10::Device gpu, bool high_priority) {
  return cuda_runtime().getStreamFromGlobalPool(gpu, high_priority);
}

inline void synchronize(c10::Device gpu) { cuda_runtime().synchronizeDevice(gpu.index()); }

}  // namespace gallop::compat
