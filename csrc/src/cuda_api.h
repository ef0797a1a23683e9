// The few parts of CUDA and NCCL that libtorch's device-neutral interfaces do not reach.
#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace gallop {

struct GpuIdentity {
  std::string name;
  std::string uuid;  // Equal in all processes that use this GPU, whatever index they see it at.
};

struct NcclSettings {
  c10::intrusive_ptr<c10d::Store> store;
  std::string group;
  int rank;
  std::vector<uint64_t> names;  // Each member's rank in the whole job.
  c10::Device device;
  std::chrono::milliseconds timeout;
  bool high_priority;
  int min_ctas;  // 0 and "" leave these three to NCCL.
  int max_ctas;
  std::string network;
};

// The functions are null if libtorch was built without CUDA.
struct CudaApi {
  GpuIdentity (*identify)(c10::DeviceIndex) = nullptr;
  // Major, minor and patch, 16 bits each.
  uint64_t (*nccl_version)() = nullptr;
  // Returns once the communicator is made, which takes all its ranks.
  c10::intrusive_ptr<c10d::Backend> (*connect_nccl)(const NcclSettings&) = nullptr;
};

// Exported, so that a library which gives libtorch another CUDA device, as the tests' simulator
// does, can fill it in while it loads.
__attribute__((visibility("default"))) CudaApi& cudaApi();

}  // namespace gallop
