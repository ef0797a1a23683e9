// Creates a group's NCCL backend.
#include "dist/nccl.h"

#include <cstring>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "core/binding.h"
#include "dist/store.h"

#ifdef GALLOP_CUDA
#include "compat/nccl.h"
#endif

namespace gallop::dist {
namespace {

#ifdef GALLOP_CUDA
c10::intrusive_ptr<c10d::Backend> connect_nccl(const NcclSettings& settings) {
  const auto options = compat::NcclBackend::Options::create(settings.high_priority);
  options->timeout = settings.timeout;
  options->group_name = settings.group;
  options->global_ranks_in_group = settings.global_ranks;
  if (settings.min_ctas > 0) options->config.minCTAs = settings.min_ctas;
  if (settings.max_ctas > 0) options->config.maxCTAs = settings.max_ctas;
  // NCCL's configuration borrows the name for as long as communicators may be made from it.
  if (!settings.network.empty()) options->config.netName = strdup(settings.network.c_str());
  // Connect now, while the store is known to be up and a failure is still one of joining.
  return compat::connect_nccl(settings.store, settings.rank,
                              static_cast<int>(settings.global_ranks.size()), settings.device,
                              options);
}
#endif

const Definitions kNcclFunctions{[] {
  define("nccl.version", [] { return nccl_api.version ? nccl_api.version() : 0; });
  // A group of one has no store.
  define("nccl.connect",
         [](const std::optional<std::shared_ptr<Store>>& shared, const std::string& group, int rank,
            const std::vector<uint64_t>& global_ranks, at::Device device, int64_t timeout,
            bool high_priority, int min_ctas, int max_ctas, const std::string& network) {
           TORCH_CHECK(nccl_api.connect, "this runtime's libtorch was built without NCCL");
           const Store store = shared ? **shared : Store{c10::make_intrusive<c10d::HashStore>()};
           return std::make_shared<c10::intrusive_ptr<c10d::Backend>>(nccl_api.connect(
               {store.of(group, "cuda"), group, rank, global_ranks, device,
                std::chrono::milliseconds(timeout), high_priority, min_ctas, max_ctas, network}));
         });
}};

}  // namespace

#ifdef GALLOP_CUDA
NcclApi nccl_api{compat::nccl_version, connect_nccl};
#else
NcclApi nccl_api;
#endif

}  // namespace gallop::dist
