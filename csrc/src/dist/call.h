// The fixed-size header that ranks compare before each payload.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "gallop.h"

namespace gallop::dist {

enum class Kind : uint8_t {
  kBarrier = GALLOP_BARRIER,
  kAllReduce = GALLOP_ALL_REDUCE,
  kReduce = GALLOP_REDUCE,
  kBroadcast = GALLOP_BROADCAST,
  kAllGather = GALLOP_ALL_GATHER,
  kAllGatherInto = GALLOP_ALL_GATHER_INTO,
  kGather = GALLOP_GATHER,
  kScatter = GALLOP_SCATTER,
  kReduceScatter = GALLOP_REDUCE_SCATTER,
  kAllToAll = GALLOP_ALL_TO_ALL,
  kSend = GALLOP_SEND,
  kRecv = GALLOP_RECV,
  kBroadcastValue = GALLOP_BROADCAST_VALUE,
  kAllGatherValues = GALLOP_ALL_GATHER_VALUES,
  kAllReduceFloats = GALLOP_ALL_REDUCE_FLOATS,
  kEndOfBackward = GALLOP_END_OF_BACKWARD,
};

enum class Op : uint8_t {
  kSum = GALLOP_SUM,
  kAverage = GALLOP_AVERAGE,
  kMin = GALLOP_MIN,
  kMax = GALLOP_MAX,
  kProduct = GALLOP_PRODUCT,
};

// Ranks send it to each other as raw bytes, and the journal hashes those, so it has no padding.
struct Call {
  static constexpr int kMaxDims = 13;

  Kind kind = Kind::kBarrier;
  Op op = Op::kSum;
  c10::ScalarType dtype = c10::ScalarType::Byte;
  c10::DeviceType device = c10::DeviceType::CPU;
  int32_t root = 0;  // The peer, for kSend and kRecv.
  int8_t sparse = 0;
  int8_t journaled = 0;  // It was queued without being compared.
  int16_t dims = 0;
  uint32_t journal = 0;  // The digest of the sender's Journal.
  int64_t numel = 0;
  int64_t shape[kMaxDims] = {};

  // Whether each rank may bring a shape of its own.
  bool uneven() const;
  bool has_tensor() const;
  bool is_transfer() const;
  bool reduces() const;
  bool rooted() const;
  bool same_tensor(const Call& other) const;
  bool matches(const Call& other) const;
  // As the user wrote it: "AllReduce(float32[3], sum)".
  std::string describe() const;
};

static_assert(sizeof(Call) == 128 && std::has_unique_object_representations_v<Call>);

struct Mismatch : std::runtime_error {
  Mismatch(int64_t rank_a, const Call& a, int64_t rank_b, const Call& b);
};

// The ranks differed before these calls, in some that they did not compare. Journal says in which.
struct JournalsDiffer : std::exception {};

// Throws JournalsDiffer or Mismatch, the same on every rank, unless all calls match. `global_ranks`
// holds each member's rank in the whole job.
void verify(const std::vector<Call>& calls, const std::vector<int64_t>& global_ranks);

}  // namespace gallop::dist
