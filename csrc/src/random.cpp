// Which devices have random state to seed and save.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>

#include "binding.h"

namespace gallop {
namespace {

const Definitions kDefinitions{[] {
  define("random.cuda_generators", [] {
    const auto& cuda = at::detail::getCUDAHooks();
    return static_cast<int64_t>(cuda.hasCUDA() ? cuda.deviceCount() : 0);
  });
  define("random.current_cuda_generator",
         [] { return static_cast<int64_t>(at::detail::getCUDAHooks().getCurrentDevice()); });
  define("random.has_mps_generator", [] { return at::detail::getMPSHooks().hasMPS(); });
}};

}  // namespace
}  // namespace gallop
