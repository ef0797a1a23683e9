// CUDA events that any thread may use.
//
// libtorch's functions on events end by making the thread's earlier device current again, which
// starts CUDA on that device. On most of Go's threads it is the first GPU, and every rank of a host
// would take hundreds of megabytes there. Under a guard, the thread's device is the event's own.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

#include <memory>

namespace gallop {

using EventPtr = std::shared_ptr<c10::Event>;

// The calling thread's current stream on a GPU.
inline c10::Stream streamOf(c10::Device device) {
  return c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device);
}

inline EventPtr recordEvent(c10::Stream stream, c10::EventFlag flag = {}) {
  const auto destroy = [device = stream.device()](c10::Event* event) {
    c10::OptionalDeviceGuard guard;
    try {
      guard.reset_device(device);
    } catch (const c10::Error&) {
      // The GPU has failed, which some other call will report.
    }
    delete event;
  };
  const c10::DeviceGuard guard(stream.device());
  const EventPtr event(new c10::Event(c10::kCUDA, flag), destroy);
  event->record(stream);
  return event;
}

// Makes later work on `stream` wait for the event.
inline void blockOn(const c10::Event& event, c10::Stream stream) {
  const c10::DeviceGuard guard(stream.device());
  event.block(stream);
}

}  // namespace gallop
