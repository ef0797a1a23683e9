#include "dist/journal.h"

#include <algorithm>

#include "dist/request.h"

namespace gallop::dist {

void Journal::add(const Call& call) {
  calls_.push_back(call);
  digest_ = extend_hash(digest_, std::as_bytes(std::span(&call, 1)));
}

void Journal::clear() {
  calls_.clear();
  digest_ = 0;
}

std::span<const Call> Journal::latest() const {
  return std::span(calls_).last(std::min<size_t>(calls_.size(), 1024));
}

Call Journal::stamp(Call call) const {
  call.journal = digest_;
  return call;
}

void Journal::explain(const Call& next, c10d::Backend& gloo,
                      const std::vector<int64_t>& global_ranks) const {
  std::vector<Call> mine = calls_;
  mine.push_back(next);
  const size_t shortest = std::ranges::min(all_gather_plain(gloo, std::vector{mine.size()}));
  mine.resize(shortest);
  const std::vector<Call> all = all_gather_plain(gloo, mine);

  std::vector<Call> calls(global_ranks.size());
  for (size_t i = 0; i < shortest; ++i) {
    for (size_t r = 0; r < global_ranks.size(); ++r) calls[r] = all[r * shortest + i];
    verify(calls, global_ranks);
  }
  TORCH_CHECK(false, "the ranks' journals have different digests, but the same calls");
}

}  // namespace gallop::dist
