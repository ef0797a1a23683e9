// The fixed-size header that ranks compare before each payload.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "gallop.h"

namespace gallop::dist {

using Kind = gallop_collective;
using Op = gallop_reduction;

// What a call is for, in a few words: "Tick", "gradients of bucket 3". Without it, ranks that are
// out of step would combine unrelated data whenever two calls had one shape. All the calls that
// users make themselves have the empty one.
using Tag = std::array<char, 64>;

// A text that does not fit is cut, and ends in a hash of the whole, so that it stays distinct.
Tag tag_of(std::string_view purpose);

// FNV-1a, by hand: std::hash may differ between the ranks' builds.
uint32_t extend_hash(uint32_t hash, std::span<const std::byte> bytes);

// Ranks send it to each other as raw bytes, and the journal hashes those, so it has no padding.
struct Call {
  static constexpr int kMaxDims = 13;

  Kind kind = GALLOP_BARRIER;
  Op op = GALLOP_SUM;
  c10::ScalarType dtype = c10::ScalarType::Byte;
  c10::DeviceType device = c10::DeviceType::CPU;
  int32_t root = 0;  // The peer, of a send or a receive.
  int16_t sparse = 0;
  int16_t dims = 0;
  uint32_t journal = 0;  // The digest of the sender's Journal.
  int64_t numel = 0;
  int64_t shape[kMaxDims] = {};
  Tag tag = {};  // Last, since PyTorch's protocol leaves it out.

  // Whether each rank may bring a shape of its own.
  bool uneven() const;
  bool has_tensor() const;
  bool is_transfer() const;
  bool reduces() const;
  bool rooted() const;
  // Whether the tensors are alike, and for the same purpose.
  bool same_payload(const Call& other) const;
  bool matches(const Call& other) const;
  // As the user wrote it: "AllReduce(float32[3], sum)". Gallop's own calls add " for Tick" or the
  // like.
  std::string describe() const;
};

static_assert(sizeof(Call) == 192 && std::has_unique_object_representations_v<Call>);

struct Mismatch : std::runtime_error {
  Mismatch(int64_t rank_a, const Call& a, int64_t rank_b, const Call& b);
};

// The ranks differed before these calls, in some that they did not compare. Journal says in which.
struct JournalsDiffer : std::exception {};

// Throws JournalsDiffer or Mismatch, the same on every rank, unless all calls match. `global_ranks`
// holds each member's rank in the whole job.
void verify(const std::vector<Call>& calls, const std::vector<int64_t>& global_ranks);

}  // namespace gallop::dist
