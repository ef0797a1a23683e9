#include "streams.h"

#include <ATen/Parallel.h>

#include <array>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <numeric>
#include <set>
#include <sstream>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

namespace simulator {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMostDevices = 16;
constexpr int kPoolSize = 32;
constexpr uint64_t kMostQueued = 1024;

const std::vector<int>& visibleDevices() {
  static const std::vector<int> devices = [] {
    const char* count = std::getenv("GALLOP_SIMULATED_GPUS");
    std::vector<int> all(std::clamp(count != nullptr ? std::atoi(count) : 2, 0, kMostDevices));
    std::iota(all.begin(), all.end(), 0);
    const char* filter = std::getenv("CUDA_VISIBLE_DEVICES");
    if (filter == nullptr) return all;
    // As in CUDA, the list ends at the first entry that names no GPU.
    std::vector<int> named;
    std::istringstream list(filter);
    for (int index; list >> index && index >= 0 && index < std::ssize(all); list.ignore()) {
      named.push_back(index);
    }
    return named;
  }();
  return devices;
}

struct Task {
  std::function<void()> run;
  Clock::time_point given;
};

struct Queue {
  std::deque<Task> tasks;
  uint64_t given = 0;
  uint64_t wanted = 0;  // Something waits for this many.
  uint64_t done = 0;
  std::condition_variable work;
  std::condition_variable progress;
};

struct Machine {
  std::mutex mutex;  // Guards all of it.
  std::unordered_map<c10::Stream, Queue> queues;
  std::chrono::milliseconds latency{10};
  HostWaits waits;
  std::string fault;
  int pooled = 0;
  std::set<c10::DeviceIndex> started;
};

// Never destroyed, since its threads run for as long as the process does.
Machine& machine = *new Machine;

void serve(Queue& queue, int slowness) {
  at::init_num_threads();
  std::unique_lock lock(machine.mutex);
  for (;;) {
    queue.work.wait(lock, [&] { return !queue.tasks.empty(); });
    const auto due = queue.tasks.front().given + slowness * machine.latency;
    if (queue.wanted <= queue.done && Clock::now() < due) {
      queue.work.wait_until(lock, due);
      continue;
    }
    std::function<void()> run = std::move(queue.tasks.front().run);
    queue.tasks.pop_front();
    lock.unlock();
    std::string fault;
    try {
      run();
    } catch (const c10::Error& error) {
      fault = error.what_without_backtrace();
    }
    run = nullptr;  // Freeing its tensors may enqueue.
    lock.lock();
    if (machine.fault.empty()) machine.fault = fault;
    if (++queue.done <= queue.wanted) queue.progress.notify_all();
  }
}

// The caller holds the mutex.
Queue& queueOf(c10::Stream stream) {
  const auto [found, made] = machine.queues.try_emplace(stream);
  if (made) std::thread(serve, std::ref(found->second), stream.id() == 0 ? 1 : 2).detach();
  return found->second;
}

void countWait(const std::string& why) {
  const std::lock_guard lock(machine.mutex);
  machine.waits = {machine.waits.count + 1, why};
  TORCH_CHECK(machine.fault.empty(), "CUDA error: device-side assert triggered: ", machine.fault);
}

c10::DeviceIndex indexOf(c10::Device device) {
  const c10::DeviceIndex index = device.has_index() ? device.index() : currentDevice();
  TORCH_CHECK(index < deviceCount(), "CUDA error: invalid device ordinal");
  return index;
}

}  // namespace

int deviceCount() { return static_cast<int>(visibleDevices().size()); }

int physicalIndex(c10::DeviceIndex device) { return visibleDevices().at(device); }

c10::DeviceIndex& currentDevice() {
  thread_local c10::DeviceIndex current = 0;
  return current;
}

c10::Stream& currentStream(c10::Device device) {
  thread_local std::array<std::optional<c10::Stream>, kMostDevices> current;
  const c10::DeviceIndex index = indexOf(device);
  if (!current[index]) current[index].emplace(c10::Stream::DEFAULT, c10::Device(c10::kCUDA, index));
  return *current[index];
}

c10::Stream streamFromPool(c10::Device device) {
  const c10::Device indexed(c10::kCUDA, indexOf(device));
  const std::lock_guard lock(machine.mutex);
  return c10::Stream(c10::Stream::UNSAFE, indexed, 1 + machine.pooled++ % kPoolSize);
}

void startCurrentDevice() {
  const std::lock_guard lock(machine.mutex);
  machine.started.insert(currentDevice());
}

std::vector<int64_t> startedDevices() {
  const std::lock_guard lock(machine.mutex);
  return {machine.started.begin(), machine.started.end()};
}

Mark markOf(c10::Stream stream) {
  const std::lock_guard lock(machine.mutex);
  return {stream, queueOf(stream).given};
}

bool reached(Mark mark) {
  const std::lock_guard lock(machine.mutex);
  return queueOf(mark.stream).done >= mark.tasks;
}

void enqueue(c10::Stream stream, std::function<void()> task) {
  const std::lock_guard lock(machine.mutex);
  Queue& queue = queueOf(stream);
  queue.tasks.push_back({std::move(task), Clock::now()});
  ++queue.given;
  if (queue.tasks.size() == 1) queue.work.notify_one();
}

void launch(c10::Stream stream, std::function<void()> kernel) {
  const uint64_t given = markOf(stream).tasks;
  if (given > kMostQueued) await({stream, given - kMostQueued});
  enqueue(stream, std::move(kernel));
}

void block(c10::Stream stream, Mark mark) {
  if (stream != mark.stream && !reached(mark)) enqueue(stream, [mark] { await(mark); });
}

void await(Mark mark) {
  std::unique_lock lock(machine.mutex);
  Queue& queue = queueOf(mark.stream);
  if (queue.done >= mark.tasks) return;
  queue.wanted = std::max(queue.wanted, mark.tasks);
  queue.work.notify_one();
  queue.progress.wait(lock, [&] { return queue.done >= mark.tasks; });
}

void hostWait(Mark mark, const std::string& why) {
  await(mark);
  countWait(why);
}

void hostWaitForDevice(c10::DeviceIndex device) {
  std::vector<Mark> marks;
  std::unique_lock lock(machine.mutex);
  for (const auto& [stream, queue] : machine.queues) {
    if (stream.device_index() == device) marks.push_back({stream, queue.given});
  }
  lock.unlock();
  for (const Mark mark : marks) await(mark);
  countWait("synchronising the device");
}

HostWaits hostWaits() {
  const std::lock_guard lock(machine.mutex);
  return machine.waits;
}

std::chrono::milliseconds exchangeLatency(std::chrono::milliseconds latency) {
  const std::lock_guard lock(machine.mutex);
  for (auto& [stream, queue] : machine.queues) queue.work.notify_one();
  return std::exchange(machine.latency, latency);
}

}  // namespace simulator
