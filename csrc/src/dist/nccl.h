// How a group reaches NCCL.
#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace gallop::dist {

struct NcclSettings {
  c10::intrusive_ptr<c10d::Store> store;
  std::string group;
  int rank;
  std::vector<uint64_t> global_ranks;  // Each member's rank in the whole job.
  c10::Device device;
  std::chrono::milliseconds timeout;
  bool high_priority;
  int min_ctas;  // 0 and "" leave these three to NCCL.
  int max_ctas;
  std::string network;
};

// The functions are null if libtorch was built without CUDA.
struct NcclApi {
  // Major, minor and patch, 16 bits each.
  uint64_t (*version)() = nullptr;
  // Returns once the communicator is made, which takes all its ranks.
  c10::intrusive_ptr<c10d::Backend> (*connect)(const NcclSettings&) = nullptr;
};

// Exported, so that the tests' simulator can fill it in while it loads.
__attribute__((visibility("default"))) extern NcclApi nccl_api;

}  // namespace gallop::dist
