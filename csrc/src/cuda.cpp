// Devices, streams, events and memory statistics. libtorch's device-neutral interfaces reach CUDA
// without its headers, so this compiles alike against every build.
#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include "binding.h"
#include "compat.h"
#include "cuda_api.h"
#include "cuda_event.h"

namespace gallop {
namespace {

using StreamRef = const std::shared_ptr<c10::Stream>&;
using EventRef = const EventPtr&;

int deviceCount() { return at::hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0; }

// Checks that `device` is a GPU of this machine, and makes CUDA ready for use.
at::Device ready(at::Device device) {
  TORCH_CHECK(device.is_cuda(), device, " is not a CUDA device");
  TORCH_CHECK(at::detail::getCUDAHooks().isBuilt(),
              "this runtime's libtorch was built without CUDA; run `gallop setup --cuda`");
  const int count = deviceCount();
  TORCH_CHECK(count > 0, "no GPU was found; check the NVIDIA driver and CUDA_VISIBLE_DEVICES");
  TORCH_CHECK(device.index() < count, "there is no ", device, ": this process sees ", count,
              " GPUs");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return device.has_index() ? device : c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice();
}

const c10::impl::DeviceGuardImplInterface& cuda() {
  return *c10::impl::getDeviceGuardImpl(c10::kCUDA);
}

void defineDevices() {
  define("cuda.device_count", [] { return deviceCount(); });
  define("mps.available", [] { return at::hasMPS(); });
  define("cuda.current_device", [] { return ready(c10::kCUDA); });
  define("cuda.identify", [](at::Device device) {
    const c10::DeviceIndex index = ready(device).index();
    const GpuIdentity identity = cudaApi().identify(index);
    return std::tuple(identity.name, identity.uuid);
  });
  define("cuda.device_guard",
         [](at::Device device) { return std::make_shared<c10::DeviceGuard>(ready(device)); });
  define("cuda.synchronize", [](at::Device device) {
    device = ready(device);
    const c10::DeviceGuard guard(device);
    cuda().synchronizeDevice(device.index());
  });
}

void defineStreams() {
  define("stream.new", [](at::Device device, bool high_priority) {
    device = ready(device);
    return std::make_shared<c10::Stream>(cuda().getStreamFromGlobalPool(device, high_priority));
  });
  define("stream.current",
         [](at::Device device) { return std::make_shared<c10::Stream>(streamOf(ready(device))); });
  define("stream.guard", [](StreamRef s) { return std::make_shared<c10::StreamGuard>(*s); });
  define("stream.done", [](StreamRef s) { return s->query(); });
  define("stream.synchronize", [](StreamRef s) { s->synchronize(); });
  define("stream.wait", [](StreamRef s, EventRef event) { blockOn(*event, *s); });
  define("stream.retain", [](StreamRef s, const at::Tensor& t) { t.record_stream(*s); });
  define("stream.record", [](StreamRef s) { return recordEvent(*s, compat::kTimedEvent); });
  define("event.done", [](EventRef event) { return event->query(); });
  define("event.synchronize", [](EventRef event) { event->synchronize(); });
  define("event.milliseconds", [](EventRef start, EventRef end) {
    const c10::DeviceGuard guard(start->device());
    start->synchronize();
    end->synchronize();
    return start->elapsedTime(*end);
  });
}

void defineMemory() {
  define("cuda.memory", [](at::Device device) {
    const c10::DeviceIndex index = ready(device).index();
    c10::DeviceAllocator* allocator = c10::getDeviceAllocator(c10::kCUDA);
    const auto stats = allocator->getDeviceStats(index);
    const auto [free, total] = allocator->getMemoryInfo(index);
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return std::tuple(stats.allocated_bytes[kAll].current, stats.allocated_bytes[kAll].peak,
                      stats.reserved_bytes[kAll].current, stats.reserved_bytes[kAll].peak, free,
                      total);
  });
  define("cuda.reset_peaks", [](at::Device device) {
    const c10::DeviceIndex index = ready(device).index();
    c10::getDeviceAllocator(c10::kCUDA)->resetPeakStats(index);
  });
  define("cuda.empty_cache", [] {
    ready(c10::kCUDA);
    c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
  });
}

// Sets libtorch's switches, in this order, and returns what they were: TF32 in cuBLAS and in cuDNN,
// cuDNN's benchmark mode, and deterministic algorithms.
std::vector<bool> exchangeSwitches(const std::vector<bool>& on) {
  at::Context& context = at::globalContext();
  std::vector<bool> before{context.allowTF32CuBLAS(), context.allowTF32CuDNN(),
                           context.benchmarkCuDNN(), context.deterministicAlgorithms()};
  context.setAllowTF32CuBLAS(on.at(0));
  context.setAllowTF32CuDNN(on.at(1));
  context.setBenchmarkCuDNN(on.at(2));
  context.setDeterministicAlgorithms(on.at(3), /*warn_only=*/false);
  context.setDeterministicCuDNN(on.at(3));
  return before;
}

const Definitions kCudaFunctions{[] {
  define("cuda.exchange_switches",
         [](const std::vector<bool>& on) { return exchangeSwitches(on); });
  defineDevices();
  defineStreams();
  defineMemory();
}};

}  // namespace
}  // namespace gallop
