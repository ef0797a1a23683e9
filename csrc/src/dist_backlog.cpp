#include "dist_backlog.h"

#include <c10/core/DeviceGuard.h>

namespace gallop::dist {
namespace {

// Asking whether a work is complete is what makes it look for an error.
bool completeOrThrow(c10d::Work& work) {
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
    c10::Event event(c10::kCUDA);
    event.record(streamOf(entry_->device));
    const std::lock_guard lock(backlog_->mutex_);
    entry_->event = std::move(event);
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
  const auto entry = std::make_shared<Entry>(Entry{pending, device, work, std::nullopt});
  const std::lock_guard lock(mutex_);
  entries_.push_back(entry);
  newest_ = std::move(work);
  return c10::make_intrusive<Followed>(shared_from_this(), entry);
}

bool Backlog::finished(const Entry& entry) const {
  return entry.event ? entry.event->query() : completeOrThrow(*entry.work);
}

void Backlog::prune(c10d::Backend& backend) {
  const std::lock_guard lock(mutex_);
  if (entries_.empty() || frozen_) return;
  // Without the guard, the watchdog's thread would start CUDA on the first GPU.
  const c10::DeviceGuard guard(entries_.front()->device);
  size_t count = 0;
  while (count < entries_.size() && finished(*entries_[count])) ++count;

  // A kernel also ends when it fails, so errors are looked for only after it has been seen to end.
  completeOrThrow(*newest_);
  const c10d::ErrorType error = backend.getError();
  TORCH_CHECK(error != c10d::ErrorType::TIMEOUT, "NCCL timed out");
  TORCH_CHECK(error == c10d::ErrorType::SUCCESS,
              "NCCL reported an error; NCCL_DEBUG=WARN shows its cause");
  if (count == 0 || frozen_) return;

  entries_.erase(entries_.begin(), entries_.begin() + count);
  if (entries_.empty()) {
    newest_.reset();
  } else {
    entries_.front()->pending.since = std::chrono::steady_clock::now();
  }
}

std::optional<Pending> Backlog::oldest() const {
  const std::lock_guard lock(mutex_);
  return entries_.empty() ? std::nullopt : std::optional(entries_.front()->pending);
}

void Backlog::release() {
  const std::lock_guard lock(mutex_);
  entries_.clear();
  newest_.reset();
}

}  // namespace gallop::dist
