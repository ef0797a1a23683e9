// The fixed-size header that ranks compare before each payload.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace gallop::dist {

// Kind and Op are numbered as in torch/dist.
enum class Kind : uint8_t {
  kBarrier,
  kAllReduce,
  kReduce,
  kBroadcast,
  kAllGather,
  kAllGatherInto,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
  kSend,
  kRecv,
  kBroadcastValue,
  kAllGatherValues,
  kAllReduceFloats,
  kEndOfBackward,  // A barrier of the shim's own, at which ranks compare their journals.
};

enum class Op : uint8_t { kSum, kAverage, kMin, kMax, kProduct };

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
  bool hasTensor() const;
  bool isTransfer() const;
  bool reduces() const;
  bool rooted() const;
  bool sameTensor(const Call& other) const;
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

// Throws JournalsDiffer or Mismatch, the same on every rank, unless all calls match. `names` holds
// each member's rank in the whole job.
void verify(const std::vector<Call>& calls, const std::vector<int64_t>& names);

}  // namespace gallop::dist
