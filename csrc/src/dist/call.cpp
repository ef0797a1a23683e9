#include "dist/call.h"

#include <algorithm>

namespace gallop::dist {
namespace {

constexpr const char* kKindNames[] = {
    "Barrier",       "AllReduce", "Reduce",         "Broadcast",       "AllGather",
    "AllGatherInto", "Gather",    "Scatter",        "ReduceScatter",   "AllToAll",
    "Send",          "Recv",      "BroadcastValue", "AllGatherValues", "AllReduceFloats",
    "EndOfBackward"};
constexpr const char* kOpNames[] = {"sum", "average", "min", "max", "product"};
static_assert(std::size(kKindNames) == GALLOP_END_OF_BACKWARD + 1);

// A header may come from another process, so its numbers are not trusted as indices.
template <typename Enum, size_t N>
std::string name_of(const char* const (&names)[N], Enum value) {
  const auto i = static_cast<size_t>(value);
  return i < N ? names[i] : "unknown";
}

std::string dtype_name(c10::ScalarType dtype) {
  using T = c10::ScalarType;
  static const std::pair<T, const char*> kNames[] = {{T::Byte, "uint8"},
                                                     {T::Char, "int8"},
                                                     {T::Short, "int16"},
                                                     {T::Int, "int32"},
                                                     {T::Long, "int64"},
                                                     {T::Half, "float16"},
                                                     {T::Float, "float32"},
                                                     {T::Double, "float64"},
                                                     {T::ComplexFloat, "complex64"},
                                                     {T::ComplexDouble, "complex128"}};
  for (const auto& [type, name] : kNames) {
    if (type == dtype) return name;
  }
  std::string name = c10::toString(dtype);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name;
}

std::string describe_tensor(const Call& call) {
  std::string text = (call.sparse ? "sparse " : "") + dtype_name(call.dtype) + "[";
  for (int i = 0; i < std::min<int>(call.dims, Call::kMaxDims); ++i) {
    if (i > 0) text += " ";
    text += call.shape[i] < 0 ? "*" : std::to_string(call.shape[i]);
  }
  text += call.dims > Call::kMaxDims ? " ...]" : "]";
  if (call.device != c10::DeviceType::CPU) text += " on " + c10::DeviceTypeName(call.device, true);
  return text;
}

}  // namespace

bool Call::uneven() const {
  return kind == Kind::kAllGather || kind == Kind::kGather || kind == Kind::kBroadcastValue ||
         kind == Kind::kAllGatherValues;
}

bool Call::has_tensor() const { return kind != Kind::kBarrier && kind != Kind::kEndOfBackward; }

bool Call::is_transfer() const { return kind == Kind::kSend || kind == Kind::kRecv; }

bool Call::reduces() const {
  return kind == Kind::kAllReduce || kind == Kind::kReduce || kind == Kind::kReduceScatter ||
         kind == Kind::kAllReduceFloats;
}

bool Call::rooted() const {
  return kind == Kind::kReduce || kind == Kind::kBroadcast || kind == Kind::kGather ||
         kind == Kind::kScatter || kind == Kind::kBroadcastValue;
}

bool Call::same_tensor(const Call& other) const {
  if (dtype != other.dtype || device != other.device || sparse != other.sparse) return false;
  return uneven() ||
         (dims == other.dims && numel == other.numel && std::ranges::equal(shape, other.shape));
}

bool Call::matches(const Call& other) const {
  return kind == other.kind && op == other.op && root == other.root &&
         journaled == other.journaled && same_tensor(other);
}

std::string Call::describe() const {
  std::string text = name_of(kKindNames, kind) + "(";
  const auto add = [&](const std::string& argument) {
    text += (text.back() == '(' ? "" : ", ") + argument;
  };
  if (has_tensor() && kind != Kind::kBroadcastValue && kind != Kind::kAllGatherValues) {
    add(describe_tensor(*this));
  }
  if (reduces()) add(name_of(kOpNames, op));
  if (rooted()) add("root " + std::to_string(root));
  if (kind == Kind::kSend) add("to " + std::to_string(root));
  if (kind == Kind::kRecv) add("from " + std::to_string(root));
  return text + (journaled ? ") in an update" : ")");
}

Mismatch::Mismatch(int64_t rank_a, const Call& a, int64_t rank_b, const Call& b)
    : std::runtime_error("rank " + std::to_string(rank_a) + " called " + a.describe() +
                         " but rank " + std::to_string(rank_b) + " called " + b.describe()) {}

void verify(const std::vector<Call>& calls, const std::vector<int64_t>& global_ranks) {
  for (const Call& call : calls) {
    if (call.journal != calls[0].journal) throw JournalsDiffer();
  }
  for (size_t r = 1; r < calls.size(); ++r) {
    if (!calls[0].matches(calls[r]))
      throw Mismatch(global_ranks[0], calls[0], global_ranks[r], calls[r]);
  }
}

}  // namespace gallop::dist
