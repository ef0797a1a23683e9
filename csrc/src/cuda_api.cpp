// Fills in CudaApi from a CUDA build of libtorch. No other file includes CUDA's headers.
#include "cuda_api.h"

#ifdef GALLOP_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/nccl.h>

#include <cstring>

// libtorch 2.16 has only the backend's successor.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using ProcessGroupNCCL = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using ProcessGroupNCCL = c10d::nccl2::ProcessGroupNCCL;
#endif
#endif

namespace gallop {

#ifdef GALLOP_CUDA
namespace {

GpuIdentity identifyGpu(c10::DeviceIndex index) {
  const cudaDeviceProp* properties = at::cuda::getDeviceProperties(index);
  return {properties->name, {properties->uuid.bytes, sizeof properties->uuid.bytes}};
}

c10::intrusive_ptr<c10d::Backend> connectNccl(const NcclSettings& settings) {
  const auto options = ProcessGroupNCCL::Options::create(settings.high_priority);
  options->timeout = settings.timeout;
  options->group_name = settings.group;
  options->global_ranks_in_group = settings.names;
  if (settings.min_ctas > 0) options->config.minCTAs = settings.min_ctas;
  if (settings.max_ctas > 0) options->config.maxCTAs = settings.max_ctas;
  // NCCL's configuration borrows the name for as long as communicators may be made from it.
  if (!settings.network.empty()) options->config.netName = strdup(settings.network.c_str());

  const c10::cuda::CUDAGuard guard(settings.device);
  const c10::intrusive_ptr<c10d::Backend> backend = c10::make_intrusive<ProcessGroupNCCL>(
      settings.store, settings.rank, static_cast<int>(settings.names.size()), options);
  // Connect now, while the store is known to be up and a failure is still one of joining.
  backend->setBoundDeviceId(guard.current_device());
  backend->eagerConnectSingleDevice(guard.current_device());
  return backend;
}

}  // namespace
#endif

CudaApi& cudaApi() {
#ifdef GALLOP_CUDA
  static CudaApi api{identifyGpu, torch::cuda::nccl::version, connectNccl};
#else
  static CudaApi api;
#endif
  return api;
}

}  // namespace gallop
