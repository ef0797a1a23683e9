// What only CUDA's own headers tell about a GPU. It compiles on a CUDA build alone.
#pragma once

#include <ATen/cuda/CUDAContextLight.h>

namespace gallop::compat {

// libtorch reads each GPU's properties once, and keeps them for good.
inline const cudaDeviceProp& gpu_properties(c10::DeviceIndex index) {
  return *at::cuda::getDeviceProperties(index);
}

}  // namespace gallop::compat
