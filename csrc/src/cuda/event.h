// CUDA events that any thread may use.
//
// libtorch's functions on events end by making the thread's earlier device current again, which
// starts CUDA on that device. On most of Go's threads it is the first GPU, and every rank of a host
// would take hundreds of megabytes there. Under a guard, the thread's device is the event's own.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

#include <memory>

namespace gallop::cuda {

using EventPtr = std::shared_ptr<c10::Event>;

inline EventPtr record_event(c10::Stream stream, c10::EventFlag flag = {}) {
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
inline void block_on(const c10::Event& event, c10::Stream stream) {
  const c10::DeviceGuard guard(stream.device());
  event.block(stream);
}

}  // namespace gallop::cuda
