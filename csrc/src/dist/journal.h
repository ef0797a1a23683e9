// The calls that a rank has queued on NCCL without comparing them with the other ranks'.
//
// Comparing each gradient bucket first would hold up the backward pass for every host in the job,
// once a bucket. Instead the next header that ranks do compare carries a digest of these calls.
#pragma once

#include <span>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "dist/call.h"

namespace gallop::dist {

class Journal {
 public:
  // A rank whose journal is full compares its next call, so that the journal stays small.
  bool full() const { return calls_.size() >= kMostCalls; }
  void add(const Call& call);
  void clear();
  // As many of the last calls as fit a message to the other ranks.
  std::span<const Call> latest() const;
  // Returns `call` with the digest.
  Call stamp(Call call) const;
  // For when all ranks have found that their digests differ, in the headers of `next`. Exchanges
  // the journals over `gloo`, and throws the Mismatch of the first calls that differ.
  [[noreturn]] void explain(const Call& next, c10d::Backend& gloo,
                            const std::vector<int64_t>& global_ranks) const;

 private:
  static constexpr size_t kMostCalls = 1 << 14;

  std::vector<Call> calls_;
  uint32_t digest_ = 0;
};

}  // namespace gallop::dist
