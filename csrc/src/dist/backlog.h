// The NCCL calls that a rank has queued, and that its GPU has not been seen to finish.
//
// A call on NCCL returns at once, and fails later or never ends. The kernels behind it then run on
// incomplete data, and nothing tells the host. So the watchdog follows this list, and whoever is
// about to keep a result waits for it to empty.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "cuda/event.h"
#include "dist/call.h"

namespace gallop::dist {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

// A call that has begun and not ended.
struct Pending {
  Call call;
  int64_t number;  // Among the group's collectives, from 1. A transfer has 0.
  std::chrono::steady_clock::time_point since;
};

// Any thread may call it.
class Backlog : public std::enable_shared_from_this<Backlog> {
 public:
  // Follows `work`, and returns the work to use in its place.
  WorkPtr add(const Call& call, int64_t number, c10::Device device, WorkPtr work);
  // Drops the calls that have finished well. Throws if `backend` has failed.
  void prune(c10d::Backend& backend);
  // The call that the GPU has come to. It has been pending since the one before it ended.
  std::optional<Pending> oldest() const;
  // How many calls have been added, and how many of those dropped.
  int64_t added() const;
  int64_t finished() const;
  // From now on no call counts as finished, since an abort ends kernels with their work half done.
  void freeze() { frozen_ = true; }
  // Lets go of the backend's works.
  void release();

 private:
  class Followed;

  // NCCL's work holds the call's tensors. So once a stream waits for it, an event on that stream
  // takes its place, or a host that runs ahead would hold every buffer that it has sent.
  struct Entry {
    Pending pending;
    c10::Device device;
    WorkPtr work;
    cuda::EventPtr event;
  };

  std::optional<Entry> entry_after(int64_t count) const;
  void drop_up_to(int64_t count);

  std::atomic<bool> frozen_ = false;
  // Guards all below, and the entries. CUDA may block, so it is never called with this held.
  mutable std::mutex mutex_;
  int64_t added_ = 0;
  int64_t finished_ = 0;
  std::deque<std::shared_ptr<Entry>> entries_;
  WorkPtr newest_;  // Any work reports the errors of its whole communicator, so one is kept.
};

}  // namespace gallop::dist
