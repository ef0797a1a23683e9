// libtorch's NCCL backend. It compiles on a CUDA build alone.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/nccl.h>

// libtorch 2.16 has only the backend's successor.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
namespace gallop::compat {
using NcclBackend = c10d::ProcessGroupNCCL;
}
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
namespace gallop::compat {
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
}
#endif

namespace gallop::compat {

// Major, minor and patch, 16 bits each.
inline uint64_t nccl_version() { return torch::cuda::nccl::version(); }

// The backend would make its communicator at the first collective. This makes it now, as
// init_process_group does when it is given a device.
inline c10::intrusive_ptr<c10d::Backend> connect_nccl(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, c10::Device gpu,
    const c10::intrusive_ptr<NcclBackend::Options>& options) {
  const c10::cuda::CUDAGuard guard(gpu);
  const c10::intrusive_ptr<c10d::Backend> backend =
      c10::make_intrusive<NcclBackend>(store, rank, size, options);
  backend->setBoundDeviceId(guard.current_device());
  backend->eagerConnectSingleDevice(guard.current_device());
  return backend;
}

}  // namespace gallop::compat
