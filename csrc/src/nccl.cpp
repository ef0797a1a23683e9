// Creates a group's NCCL backend.
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "binding.h"
#include "cuda_api.h"
#include "dist_store.h"

namespace gallop::dist {
namespace {

const Definitions kNcclFunctions{[] {
  define("nccl.version", [] { return cudaApi().nccl_version ? cudaApi().nccl_version() : 0; });
  // A group of one has no store.
  define("nccl.connect",
         [](const std::optional<std::shared_ptr<Store>>& shared, const std::string& group, int rank,
            const std::vector<uint64_t>& names, at::Device device, int64_t timeout,
            bool high_priority, int min_ctas, int max_ctas, const std::string& network) {
           TORCH_CHECK(cudaApi().connect_nccl, "this runtime's libtorch was built without NCCL");
           const Store store = shared ? **shared : Store{c10::make_intrusive<c10d::HashStore>()};
           return std::make_shared<c10::intrusive_ptr<c10d::Backend>>(cudaApi().connect_nccl(
               {store.of(group, "cuda"), group, rank, names, device,
                std::chrono::milliseconds(timeout), high_priority, min_ctas, max_ctas, network}));
         });
}};

}  // namespace
}  // namespace gallop::dist
