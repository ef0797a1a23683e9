// Tells libtorch that it has a CUDA device.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "cuda/devices.h"
#include "memory.h"
#include "random.h"
#include "streams.h"

namespace simulator {
namespace {

struct Event {
  Mark mark;
  // Only an event that is timed has one, which is set when the stream gets there.
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

const Event& eventAt(void* address) { return *static_cast<Event*>(address); }

// CUDA's functions on events end by selecting the thread's current GPU anew, which starts CUDA
// there.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return simulator::deviceCount(); }

  c10::Device getDevice() const override { return {c10::kCUDA, currentDevice()}; }
  void setDevice(c10::Device device) const override {
    currentDevice() = currentStream(device).device_index();
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    currentDevice() = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return currentStream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, currentStream(device).device());
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return streamFromPool(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return std::exchange(currentStream(stream.device()), stream);
  }
  bool queryStream(const c10::Stream& stream) const override { return reached(markOf(stream)); }
  void synchronizeStream(const c10::Stream& stream) const override {
    hostWait(markOf(stream), "synchronising a stream");
  }
  void synchronizeDevice(c10::DeviceIndex device) const override { hostWaitForDevice(device); }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    deviceAllocator().recordStream(memory, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    startCurrentDevice();
    decltype(Event::time) time;
    if (flag != c10::EventFlag{}) {
      time = std::make_shared<std::chrono::steady_clock::time_point>();
      enqueue(stream, [time] { *time = std::chrono::steady_clock::now(); });
    }
    destroyEvent(std::exchange(*event, new Event{markOf(stream), time}), 0);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    if (event != nullptr) startCurrentDevice();
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    startCurrentDevice();
    if (event != nullptr) simulator::block(stream, eventAt(event).mark);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || reached(eventAt(event).mark);
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) hostWait(eventAt(event).mark, "synchronising an event");
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "CUDA error: device not ready");
    const auto elapsed = *eventAt(end).time - *eventAt(start).time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

const bool kDeviceInstalled = [] {
  gallop::cuda::identify = [](c10::DeviceIndex device) {
    return gallop::cuda::Identity{"Simulated GPU", std::string(16, 'a' + physicalIndex(device))};
  };
  return true;
}();

}  // namespace
}  // namespace simulator

namespace at {

// libtorch finds it by this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {
    TORCH_CHECK(hasCUDA(), "No CUDA GPUs are available");
    c10::SetAllocator(c10::kCUDA, &simulator::deviceAllocator());
  }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return deviceCount() > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return simulator::deviceCount(); }
  int getNumGPUs() const override { return deviceCount(); }
  DeviceIndex getCurrentDevice() const override { return simulator::currentDevice(); }
  DeviceIndex current_device() const override { return getCurrentDevice(); }

  const Generator& getDefaultGenerator(DeviceIndex device) const override {
    return simulator::defaultGenerator(device);
  }
  Generator getNewGenerator(DeviceIndex device) const override {
    return simulator::newGenerator(device);
  }

  Allocator* getCUDADeviceAllocator() const override { return &simulator::deviceAllocator(); }
  Allocator* getPinnedMemoryAllocator() const override { return &simulator::pinnedAllocator(); }
  bool isPinnedPtr(const void* address) const override { return simulator::isPinned(address); }
};

REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
