// Simulated GPUs and their streams.
//
// A stream runs a task once something waits for it, or once the task has lain for a while. So work
// that nobody waits for is still undone when its result is read, and yet every stream makes
// progress by itself, as the ranks of a collective need.
#pragma once

#include <c10/core/Stream.h>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace simulator {

// The GPUs that this process sees: GALLOP_SIMULATED_GPUS, two by default, through the filter of
// CUDA_VISIBLE_DEVICES.
int deviceCount();
// A GPU's number on the machine, which is the same in all processes.
int physicalIndex(c10::DeviceIndex device);

// These two belong to the calling thread. A device without an index is the current one.
c10::DeviceIndex& currentDevice();
c10::Stream& currentStream(c10::Device device);
c10::Stream streamFromPool(c10::Device device);

// Notes that real CUDA would now have a context on the thread's current GPU.
void startCurrentDevice();
std::vector<int64_t> startedDevices();

// The end of the work that a stream had been given at some moment.
struct Mark {
  c10::Stream stream;
  uint64_t tasks;
};

Mark markOf(c10::Stream stream);
bool reached(Mark mark);
// An exception in the task is, like a failed assertion in a kernel, the error of every later wait.
void enqueue(c10::Stream stream, std::function<void()> task);
// Enqueues a kernel. As CUDA does, it blocks while the stream is too far behind.
void launch(c10::Stream stream, std::function<void()> kernel);
// Makes later work on `stream` wait for a mark.
void block(c10::Stream stream, Mark mark);

// Waits as a real host would have to. These are counted, with `why` for a test's message.
void hostWait(Mark mark, const std::string& why);
void hostWaitForDevice(c10::DeviceIndex device);
// Waits for the simulation's own reasons.
void await(Mark mark);

struct HostWaits {
  int64_t count = 0;
  std::string last;
};
HostWaits hostWaits();

// Sets how long a task lies on a default stream, and returns what it was. On others it is twice
// that.
std::chrono::milliseconds exchangeLatency(std::chrono::milliseconds latency);

}  // namespace simulator
