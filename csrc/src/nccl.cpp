// Creates ProcessGroupNCCL, where this libtorch has it.
#include <torch/csrc/distributed/c10d/Backend.hpp>

#ifdef USE_C10D_NCCL
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/nccl.h>

// libtorch 2.16 has only the backend's successor.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using ProcessGroupNCCL = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using ProcessGroupNCCL = c10d::nccl2::ProcessGroupNCCL;
#endif
#endif

#include "binding.h"
#include "dist_store.h"

namespace gallop::dist {
namespace {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

#ifdef USE_C10D_NCCL
std::shared_ptr<BackendPtr> connect(const std::shared_ptr<Store>& store, const std::string& group,
                                    int rank, const std::vector<uint64_t>& names, at::Device device,
                                    int64_t timeout, bool high_priority, int min_ctas, int max_ctas,
                                    const std::string& network) {
  // By default PyTorch's watchdog ends the process on an error. 2 has it abort the communicator
  // only, so that the error reaches Go.
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2", /*overwrite=*/0);

  const auto options = ProcessGroupNCCL::Options::create(high_priority);
  options->timeout = std::chrono::milliseconds(timeout);
  options->group_name = group;
  options->global_ranks_in_group = names;
  if (min_ctas > 0) options->config.minCTAs = min_ctas;
  if (max_ctas > 0) options->config.maxCTAs = max_ctas;
  // NCCL's configuration borrows the name for as long as communicators may be made from it.
  if (!network.empty()) options->config.netName = strdup(network.c_str());

  const c10::cuda::CUDAGuard guard(device);
  const BackendPtr backend = c10::make_intrusive<ProcessGroupNCCL>(
      store->of(group, "cuda"), rank, static_cast<int>(names.size()), options);
  // Connect now, while the store is known to be up and a failure is still one of joining.
  backend->setBoundDeviceId(guard.current_device());
  backend->eagerConnectSingleDevice(guard.current_device());
  return std::make_shared<BackendPtr>(backend);
}
#endif

const Definitions kNcclFunctions{[] {
#ifdef USE_C10D_NCCL
  // Major, minor and patch, 16 bits each; 0 without NCCL.
  define("nccl.version", [] { return torch::cuda::nccl::version(); });
  define("nccl.connect",
         [](const std::shared_ptr<Store>& store, const std::string& group, int rank,
            const std::vector<uint64_t>& names, at::Device device, int64_t timeout,
            bool high_priority, int min_ctas, int max_ctas, const std::string& network) {
           return connect(store, group, rank, names, device, timeout, high_priority, min_ctas,
                          max_ctas, network);
         });
#else
  define("nccl.version", [] { return 0; });
#endif
}};

}  // namespace
}  // namespace gallop::dist
