// Collectives among the ranks of one host, through a segment that they all map.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "dist/call.h"

namespace gallop::dist {

// gloo sends each message through a socket and a thread of its own, which on one host costs far
// more than the copy. Here a rank copies a chunk into the segment, and the others read it there.
//
// Data moves in rounds: each rank fills a slot of its own, all pass a barrier, and each reads the
// others' slots. Rounds alternate between two sets of slots, so one barrier a round is enough: a
// rank that has arrived for round n is done with round n-1, whose slots round n+1 reuses. A long
// tensor takes many rounds, so the segment's size does not depend on the model.
//
// The barrier is one counter of arrivals that only grows, so it is never reset under a slow rank.
// It holds no lock that a dying rank could leave taken.
//
// One thread at a time may call it, wake() apart. After an exception it must not be used again.
class SharedMemory {
 public:
  using Bytes = std::span<std::byte>;

  static size_t segment_size(size_t ranks);

  // Maps the zero-filled file `fd`, which stays the caller's. `global_ranks` is as for verify().
  // `check` is called during long waits and ends them by throwing.
  SharedMemory(int fd, int rank, std::vector<int64_t> global_ranks, std::function<void()> check);
  ~SharedMemory();
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  // Sends a header with the next round, which then verifies it. Each collective below has at least
  // one round and reads no payload before the first has ended, so the check costs no extra barrier.
  void announce(const Call& call);
  // Every rank's last verified header.
  const std::vector<Call>& calls() const { return calls_; }

  // Ends a round.
  void barrier();
  // Reductions combine in rank order, so every rank gets the same bits. An average only sums.
  void all_reduce(Bytes data, c10::ScalarType dtype, Op op);
  void reduce_scatter(Bytes out, Bytes in, c10::ScalarType dtype, Op op);
  void broadcast(Bytes data, int root);
  // `out` has one entry a rank, of the size that this rank brings.
  void all_gather(const std::vector<Bytes>& out, Bytes in);

  // Makes a sleeping wait call `check` now.
  void wake();

 private:
  struct Control;
  struct Slot;

  Slot& slot(int rank, uint32_t round) const;
  std::byte* outbox() const;
  const std::byte* inbox(int rank) const;
  bool shares_core() const;
  void await(uint32_t arrivals);
  void all_reduce_one_shot(Bytes chunk, c10::ScalarType dtype, Op op);
  void all_reduce_two_shot(Bytes chunk, c10::ScalarType dtype, Op op);

  const int rank_;
  const int size_;
  const std::vector<int64_t> global_ranks_;
  const std::function<void()> check_;
  Control* control_ = nullptr;
  uint32_t round_ = 0;  // Rounds ended. It wraps, as does the count of arrivals.
  bool announced_ = false;
  std::vector<Call> calls_;
};

}  // namespace gallop::dist
