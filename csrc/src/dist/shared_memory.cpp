#include "dist/shared_memory.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#ifdef __linux__
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <system_error>
#include <thread>

#include "dist/combine.h"

namespace gallop::dist {
namespace {

using namespace std::chrono_literals;

constexpr size_t kLine = 64;
// Small enough that a chunk is still in cache when the other ranks read it.
constexpr size_t kSlotBytes = 256 << 10;
// Up to here, one barrier less saves more than dividing the arithmetic among the ranks would.
constexpr size_t kOneShotBytes = 32 << 10;
// A few times what it costs to sleep and be woken.
constexpr auto kSpin = 200us;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

#ifdef __linux__
// Counts from 1, so that a new segment's zeros name no core.
int current_core() { return sched_getcpu() + 1; }

// The limit covers a wake() that comes between a waiter's check and its sleep.
void sleep_on(std::atomic<uint32_t>& word, uint32_t seen) {
  const timespec limit{0, 100'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &limit, nullptr, 0);
}

void wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}
#else
int current_core() { return 0; }
void sleep_on(std::atomic<uint32_t>&, uint32_t) { std::this_thread::sleep_for(50us); }
void wake_all(std::atomic<uint32_t>&) {}
#endif

// Compares counts that wrap around.
bool reached(uint32_t count, uint32_t target) { return static_cast<int32_t>(count - target) >= 0; }

// The part of `data` from `offset` on, at most `limit` long; empty past the end.
SharedMemory::Bytes slice(SharedMemory::Bytes data, size_t offset, size_t limit) {
  if (offset >= data.size()) return {};
  return data.subspan(offset, std::min(limit, data.size() - offset));
}

void copy_bytes(std::byte* to, const std::byte* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

// out = source(0) op source(1) op ..., from the left.
template <typename Source>
void fold(std::byte* out, size_t bytes, int ranks, c10::ScalarType dtype, Op op, Source source) {
  combine(out, source(0), source(1), bytes, dtype, op);
  for (int r = 2; r < ranks; ++r) combine(out, out, source(r), bytes, dtype, op);
}

}  // namespace

// What different ranks write lies two cache lines apart, since CPUs fetch lines in pairs.
struct SharedMemory::Control {
  alignas(2 * kLine) std::atomic<uint32_t> arrivals;
  std::atomic<uint32_t> sleepers;
};

struct SharedMemory::Slot {
  alignas(2 * kLine) std::atomic<int> core;  // Where the rank ran at its last barrier; set 0 only.
  alignas(2 * kLine) Call call;
  std::byte data[kSlotBytes];
};

size_t SharedMemory::segment_size(size_t ranks) {
  return sizeof(Control) + 2 * ranks * sizeof(Slot);
}

SharedMemory::SharedMemory(int fd, int rank, std::vector<int64_t> global_ranks,
                           std::function<void()> check)
    : rank_(rank),
      size_(static_cast<int>(global_ranks.size())),
      global_ranks_(std::move(global_ranks)),
      check_(std::move(check)),
      calls_(size_) {
  TORCH_CHECK(size_ >= 2 && static_cast<size_t>(size_) <= kSlotBytes / kLine,
              "shared memory cannot serve ", size_, " ranks");
  struct stat file{};
  TORCH_CHECK(fstat(fd, &file) == 0 && static_cast<size_t>(file.st_size) == segment_size(size_),
              "the shared-memory segment has the wrong size; run the same build on every rank");
  void* base = mmap(nullptr, segment_size(size_), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (base == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "mapping shared memory");
  }
  control_ = static_cast<Control*>(base);
}

SharedMemory::~SharedMemory() { munmap(control_, segment_size(size_)); }

SharedMemory::Slot& SharedMemory::slot(int rank, uint32_t round) const {
  return reinterpret_cast<Slot*>(control_ + 1)[2 * rank + round % 2];
}

// What this rank sends in the coming round.
std::byte* SharedMemory::outbox() const { return slot(rank_, round_ + 1).data; }

// What `rank` sent in the round just ended.
const std::byte* SharedMemory::inbox(int rank) const { return slot(rank, round_).data; }

void SharedMemory::announce(const Call& call) {
  slot(rank_, round_ + 1).call = call;
  announced_ = true;
}

void SharedMemory::wake() { wake_all(control_->arrivals); }

// Spinning on the core of a rank that is waited for only holds that rank up.
bool SharedMemory::shares_core() const {
  const int mine = current_core();
  for (int r = 0; r < size_; ++r) {
    if (r != rank_ && slot(r, 0).core.load(std::memory_order_relaxed) == mine) return true;
  }
  return false;
}

void SharedMemory::barrier() {
  // Writing only changes keeps the line in the other ranks' caches.
  auto& core = slot(rank_, 0).core;
  if (core.load(std::memory_order_relaxed) != current_core()) {
    core.store(current_core(), std::memory_order_relaxed);
  }
  ++round_;
  // The last rank to arrive wakes the others, but spares the system call if they all still spin.
  const uint32_t everyone = round_ * static_cast<uint32_t>(size_);
  if (control_->arrivals.fetch_add(1) + 1 != everyone) {
    await(everyone);
  } else if (control_->sleepers.load() != 0) {
    wake();
  }
  if (std::exchange(announced_, false)) {
    for (int r = 0; r < size_; ++r) calls_[r] = slot(r, round_).call;
    verify(calls_, global_ranks_);
  }
}

// Spins first, since ranks in step arrive within microseconds of each other. Then it sleeps, and
// looks between sleeps at whether the group has failed.
void SharedMemory::await(uint32_t everyone) {
  auto& arrivals = control_->arrivals;
  if (!shares_core()) {
    const auto until = std::chrono::steady_clock::now() + kSpin;
    do {
      for (int i = 0; i < 32; ++i) {
        if (reached(arrivals.load(std::memory_order_acquire), everyone)) return;
        relax();
      }
    } while (std::chrono::steady_clock::now() < until);
  }
  for (uint32_t seen = arrivals.load(); !reached(seen, everyone); seen = arrivals.load()) {
    try {
      check_();
    } catch (...) {
      // A rank may complete the round and leave between the two looks.
      if (reached(arrivals.load(), everyone)) return;
      throw;
    }
    // No wake-up is lost: either the last rank sees this count, or the futex sees its arrival.
    control_->sleepers.fetch_add(1);
    sleep_on(arrivals, seen);
    control_->sleepers.fetch_sub(1);
  }
}

// This and the loops below run at least once: an empty tensor's header needs a round too.
void SharedMemory::all_reduce(Bytes data, c10::ScalarType dtype, Op op) {
  size_t done = 0;
  do {
    const Bytes chunk = slice(data, done, kSlotBytes);
    if (size_ == 2 || chunk.size() <= kOneShotBytes) {
      all_reduce_one_shot(chunk, dtype, op);
    } else {
      all_reduce_two_shot(chunk, dtype, op);
    }
    done += kSlotBytes;
  } while (done < data.size());
}

// Every rank reduces all of the chunk.
void SharedMemory::all_reduce_one_shot(Bytes chunk, c10::ScalarType dtype, Op op) {
  copy_bytes(outbox(), chunk.data(), chunk.size());
  barrier();
  // The first step of the fold overwrites the chunk, so later ranks read their own copy.
  fold(chunk.data(), chunk.size(), size_, dtype, op,
       [&](int r) { return r == rank_ && r < 2 ? chunk.data() : inbox(r); });
}

// A reduce-scatter and an all-gather: each rank reduces one part, and all read the results.
void SharedMemory::all_reduce_two_shot(Bytes chunk, c10::ScalarType dtype, Op op) {
  const size_t step = (chunk.size() + size_ * kLine - 1) / (size_ * kLine) * kLine;
  const auto part = [&](int r) { return slice(chunk, r * step, step); };
  for (int r = 0; r < size_; ++r) {
    if (r != rank_ && !part(r).empty()) {
      copy_bytes(outbox() + r * step, part(r).data(), part(r).size());
    }
  }
  barrier();
  if (const Bytes mine = part(rank_); !mine.empty()) {
    fold(outbox(), mine.size(), size_, dtype, op,
         [&](int r) { return r == rank_ ? mine.data() : inbox(r) + rank_ * step; });
  }
  barrier();
  for (int r = 0; r < size_; ++r) copy_bytes(part(r).data(), inbox(r), part(r).size());
}

void SharedMemory::reduce_scatter(Bytes out, Bytes in, c10::ScalarType dtype, Op op) {
  const size_t step = kSlotBytes / size_ / kLine * kLine;
  size_t done = 0;
  do {
    const Bytes chunk = slice(out, done, step);
    // This rank's own chunk goes through its slot too, since `out` may lie inside `in`.
    for (int r = 0; r < size_; ++r) {
      copy_bytes(outbox() + r * step, in.data() + r * out.size() + done, chunk.size());
    }
    barrier();
    fold(chunk.data(), chunk.size(), size_, dtype, op,
         [&](int r) { return inbox(r) + rank_ * step; });
    done += step;
  } while (done < out.size());
}

void SharedMemory::broadcast(Bytes data, int root) {
  size_t done = 0;
  do {
    const Bytes chunk = slice(data, done, kSlotBytes);
    if (rank_ == root) copy_bytes(outbox(), chunk.data(), chunk.size());
    barrier();
    if (rank_ != root) copy_bytes(chunk.data(), inbox(root), chunk.size());
    done += kSlotBytes;
  } while (done < data.size());
}

void SharedMemory::all_gather(const std::vector<Bytes>& out, Bytes in) {
  const size_t longest = std::ranges::max(out, {}, &Bytes::size).size();
  size_t done = 0;
  do {
    const Bytes chunk = slice(in, done, kSlotBytes);
    copy_bytes(outbox(), chunk.data(), chunk.size());
    barrier();
    for (int r = 0; r < size_; ++r) {
      const Bytes to = slice(out[r], done, kSlotBytes);
      if (r != rank_ || to.data() != chunk.data()) copy_bytes(to.data(), inbox(r), to.size());
    }
    done += kSlotBytes;
  } while (done < longest);
}

}  // namespace gallop::dist
