#include "dist/backlog.h"

#include "compat/devices.h"

namespace gallop::dist {
namespace {

// Asking whether a work is complete is what makes it look for an error.
bool complete_or_throw(c10d::Work& work) {
  const bool complete = work.isCompleted();
  if (const std::exception_ptr error = work.exception()) std::rethrow_exception(error);
  return complete;
}

}  // namespace

class Backlog::Followed : public c10d::Work {
 public:
  Followed(std::shared_ptr<Backlog> backlog, std::shared_ptr<Entry> entry)
      : backlog_(std::move(backlog)), entry_(std::move(entry)), work_(entry_->work) {}

  bool isCompleted() override { return work_->isCompleted(); }
  std::vector<at::Tensor> result() override { return work_->result(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return work_->getFuture(); }

  bool wait(std::chrono::milliseconds timeout) override {
    work_->wait(timeout);
    cuda::EventPtr event = cuda::record_event(compat::current_stream(entry_->device));
    const std::lock_guard lock(backlog_->mutex_);
    entry_->event.swap(event);
    entry_->work.reset();
    return true;
  }

 private:
  const std::shared_ptr<Backlog> backlog_;
  const std::shared_ptr<Entry> entry_;
  const WorkPtr work_;
};

WorkPtr Backlog::add(const Call& call, int64_t number, c10::Device device, WorkPtr work) {
  const Pending pending{call, number, std::chrono::steady_clock::now()};
  const auto entry = std::make_shared<Entry>(Entry{pending, device, work, nullptr});
  const std::lock_guard lock(mutex_);
  entries_.push_back(entry);
  ++added_;
  newest_.swap(work);
  return c10::make_intrusive<Followed>(shared_from_this(), entry);
}

// Returns the entry of the call after `count` finished ones, if it is still here.
std::optional<Backlog::Entry> Backlog::entry_after(int64_t count) const {
  const std::lock_guard lock(mutex_);
  const int64_t position = count - finished_;
  if (position < 0 || position >= std::ssize(entries_)) return std::nullopt;
  return *entries_[position];
}

void Backlog::prune(c10d::Backend& backend) {
  std::unique_lock lock(mutex_);
  if (entries_.empty() || frozen_) return;
  int64_t count = finished_;
  const c10::Device device = entries_.front()->device;
  lock.unlock();

  const c10::DeviceGuard guard(device);  // A work has events too: see cuda/event.h.
  while (const std::optional<Entry> entry = entry_after(count)) {
    if (!(entry->event ? entry->event->query() : complete_or_throw(*entry->work))) break;
    ++count;
  }
  // A kernel also ends when it fails, so errors are looked for only after it has been seen to end.
  lock.lock();
  const WorkPtr newest = newest_;
  lock.unlock();
  if (newest) complete_or_throw(*newest);
  const c10d::ErrorType error = backend.getError();
  TORCH_CHECK(error != c10d::ErrorType::TIMEOUT, "NCCL timed out");
  TORCH_CHECK(error == c10d::ErrorType::SUCCESS,
              "NCCL reported an error; NCCL_DEBUG=WARN shows its cause");
  drop_up_to(count);
}

void Backlog::drop_up_to(int64_t count) {
  // These two are destroyed after the lock is released.
  std::vector<std::shared_ptr<Entry>> dropped;
  WorkPtr newest;
  const std::lock_guard lock(mutex_);
  if (frozen_ || count <= finished_) return;
  for (; finished_ < count; ++finished_) {
    dropped.push_back(std::move(entries_.front()));
    entries_.pop_front();
  }
  if (entries_.empty()) {
    newest.swap(newest_);
  } else {
    entries_.front()->pending.since = std::chrono::steady_clock::now();
  }
}

std::optional<Pending> Backlog::oldest() const {
  const std::lock_guard lock(mutex_);
  return entries_.empty() ? std::nullopt : std::optional(entries_.front()->pending);
}

int64_t Backlog::added() const {
  const std::lock_guard lock(mutex_);
  return added_;
}

int64_t Backlog::finished() const {
  const std::lock_guard lock(mutex_);
  return finished_;
}

void Backlog::release() {
  freeze();
  c10::OptionalDeviceGuard guard;
  if (const std::optional<Entry> entry = entry_after(finished())) guard.reset_device(entry->device);
  std::deque<std::shared_ptr<Entry>> entries;
  WorkPtr newest;
  const std::lock_guard lock(mutex_);
  entries.swap(entries_);
  newest.swap(newest_);
}

}  // namespace gallop::dist
