// The CPU allocator. It counts live bytes, which Go's collector cannot see, and keeps large freed
// blocks for reuse, since a training step asks for the same sizes again and fresh pages are slow.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <bit>
#include <chrono>
#include <list>
#include <mutex>
#include <unordered_map>

#include "runtime.h"

namespace gallop {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kSmallestCached = size_t{64} << 10;
constexpr size_t kSlack = size_t{16} << 20;
constexpr auto kMaxIdle = std::chrono::seconds(10);

// Stands before the data, and keeps the alignment that libtorch's kernels expect.
struct alignas(64) Header {
  size_t size;
  size_t capacity;
};

std::atomic<int64_t> live_bytes{0};

// Sixteen size classes for each power of two, so that shapes that vary still share blocks.
size_t capacity_for(size_t size) {
  if (size < kSmallestCached) return size;
  const size_t step = std::bit_floor(size) / 16;
  return (size + step - 1) / step * step;
}

// Idle and used blocks together stay within an eighth, plus kSlack, of the most ever in use.
class Cache {
 public:
  Header* take(size_t capacity) {
    const std::lock_guard lock(mutex_);
    Header* block = nullptr;
    if (const auto found = by_capacity_.find(capacity); found != by_capacity_.end()) {
      block = remove(found, std::prev(found->second.end()));  // the newest is the warmest
    }
    const size_t used = used_ + capacity;
    const size_t peak = std::max(peak_, used);
    const auto stale = Clock::now() - kMaxIdle;
    while (!idle_.empty() &&
           (used + idle_bytes_ > peak + peak / 8 + kSlack || idle_.front().since < stale)) {
      const auto oldest = by_capacity_.find(idle_.front().block->capacity);
      c10::free_cpu(remove(oldest, oldest->second.begin()));
    }
    if (block == nullptr) block = static_cast<Header*>(c10::alloc_cpu(sizeof(Header) + capacity));
    used_ = used;
    peak_ = peak;
    return block;
  }

  void give(Header* block) {
    const std::lock_guard lock(mutex_);
    used_ -= block->capacity;
    idle_bytes_ += block->capacity;
    by_capacity_[block->capacity].push_back(idle_.insert(idle_.end(), {block, Clock::now()}));
  }

 private:
  struct Idle {
    Header* block;
    Clock::time_point since;
  };
  using Entries = std::list<std::list<Idle>::iterator>;  // oldest first, never empty
  using Index = std::unordered_map<size_t, Entries>;

  Header* remove(Index::iterator size_class, Entries::iterator entry) {
    Header* block = (*entry)->block;
    idle_bytes_ -= block->capacity;
    idle_.erase(*entry);
    size_class->second.erase(entry);
    if (size_class->second.empty()) by_capacity_.erase(size_class);
    return block;
  }

  std::mutex mutex_;
  std::list<Idle> idle_;  // oldest first
  Index by_capacity_;
  size_t used_ = 0;
  size_t peak_ = 0;
  size_t idle_bytes_ = 0;
};

// Never destroyed: tensors may be freed while the process exits.
Cache& cache() {
  static auto* instance = new Cache;
  return *instance;
}

void deallocate(void* data) {
  if (data == nullptr) return;
  Header* block = static_cast<Header*>(data) - 1;
  live_bytes.fetch_sub(static_cast<int64_t>(block->size), std::memory_order_relaxed);
  block->capacity < kSmallestCached ? c10::free_cpu(block) : cache().give(block);
}

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, nullptr, deallocate, c10::kCPU};
    TORCH_CHECK(size < size_t{1} << 62, "cannot allocate ", size, " bytes");
    const size_t capacity = capacity_for(size);
    Header* block = capacity < kSmallestCached
                        ? static_cast<Header*>(c10::alloc_cpu(sizeof(Header) + capacity))
                        : cache().take(capacity);
    *block = {size, capacity};
    live_bytes.fetch_add(static_cast<int64_t>(size), std::memory_order_relaxed);
    return {block + 1, block + 1, deallocate, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return deallocate; }

  void copy_data(void* target, const void* source, size_t count) const override {
    default_copy_data(target, source, count);
  }
};

const Definitions kDefinitions{[] { define("memory.cpu_bytes", [] { return cpu_bytes(); }); }};

}  // namespace

void install_allocator() { c10::SetCPUAllocator(new Allocator, /*priority=*/1); }

int64_t cpu_bytes() noexcept { return live_bytes.load(std::memory_order_relaxed); }

}  // namespace gallop
