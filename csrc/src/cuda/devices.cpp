// Devices, streams, events and memory statistics, through libtorch's device-neutral interfaces.
#include "cuda/devices.h"

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include "compat/devices.h"
#include "core/binding.h"
#include "cuda/event.h"

#ifdef GALLOP_CUDA
#include "compat/gpu_properties.h"
#endif

namespace gallop::cuda {

#ifdef GALLOP_CUDA
Identity (*identify)(c10::DeviceIndex) = [](c10::DeviceIndex index) {
  const auto& properties = compat::gpu_properties(index);
  return Identity{properties.name, {properties.uuid.bytes, sizeof properties.uuid.bytes}};
};
#else
Identity (*identify)(c10::DeviceIndex) = nullptr;
#endif

namespace {

using StreamRef = const std::shared_ptr<c10::Stream>&;
using EventRef = const EventPtr&;

// Checks that `device` is a GPU of this machine, and makes CUDA ready for use.
at::Device ready(at::Device device) {
  TORCH_CHECK(device.is_cuda(), device, " is not a CUDA device");
  TORCH_CHECK(compat::built_with_cuda(),
              "this runtime's libtorch was built without CUDA; run `gallop setup --cuda`");
  const int count = compat::gpu_count();
  TORCH_CHECK(count > 0, "no GPU was found; check the NVIDIA driver and CUDA_VISIBLE_DEVICES");
  TORCH_CHECK(device.index() < count, "there is no ", device, ": this process sees ", count,
              " GPUs");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return device.has_index() ? device : compat::current_gpu();
}

void define_devices() {
  define("cuda.device_count", compat::gpu_count);
  define("mps.available", [] { return at::hasMPS(); });
  define("cuda.current_device", [] { return ready(c10::kCUDA); });
  define("cuda.identify", [](at::Device device) {
    const c10::DeviceIndex index = ready(device).index();
    const Identity identity = identify(index);
    return std::tuple(identity.name, identity.uuid);
  });
  define("cuda.device_guard",
         [](at::Device device) { return std::make_shared<c10::DeviceGuard>(ready(device)); });
  define("cuda.synchronize", [](at::Device device) {
    device = ready(device);
    const c10::DeviceGuard guard(device);
    compat::synchronize(device);
  });
}

void define_streams() {
  define("stream.new", [](at::Device device, bool high_priority) {
    device = ready(device);
    return std::make_shared<c10::Stream>(compat::pooled_stream(device, high_priority));
  });
  define("stream.current", [](at::Device device) {
    return std::make_shared<c10::Stream>(compat::current_stream(ready(device)));
  });
  define("stream.guard", [](StreamRef s) { return std::make_shared<c10::StreamGuard>(*s); });
  define("stream.done", [](StreamRef s) { return s->query(); });
  define("stream.synchronize", [](StreamRef s) { s->synchronize(); });
  define("stream.wait", [](StreamRef s, EventRef event) { block_on(*event, *s); });
  define("stream.retain", [](StreamRef s, const at::Tensor& t) { t.record_stream(*s); });
  define("stream.record", [](StreamRef s) { return record_event(*s, compat::kTimedEvent); });
  define("event.done", [](EventRef event) { return event->query(); });
  define("event.synchronize", [](EventRef event) { event->synchronize(); });
  define("event.milliseconds", [](EventRef start, EventRef end) {
    const c10::DeviceGuard guard(start->device());
    start->synchronize();
    end->synchronize();
    return start->elapsedTime(*end);
  });
}

void define_memory() {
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
std::vector<bool> exchange_switches(const std::vector<bool>& on) {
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

const Definitions kDevicesFunctions{[] {
  define("cuda.exchange_switches", exchange_switches);
  define_devices();
  define_streams();
  define_memory();
}};

}  // namespace
}  // namespace gallop::cuda
