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

// Beside one of Gallop's calls, the lack of a tag is worth saying.
std::string describe_beside(const Call& call, const Call& other) {
  const bool untagged = call.tag[0] == 0 && other.tag[0] != 0;
  return call.describe() + (untagged ? " for the program's own use" : "");
}

}  // namespace

uint32_t extend_hash(uint32_t hash, std::span<const std::byte> bytes) {
  for (const std::byte byte : bytes) hash = (hash ^ static_cast<uint32_t>(byte)) * 16777619u;
  return hash;
}

Tag tag_of(std::string_view purpose) {
  Tag tag = {};
  if (purpose.size() <= tag.size()) {
    std::ranges::copy(purpose, tag.begin());
    return tag;
  }
  const std::string end =
      "... #" + std::to_string(extend_hash(0, std::as_bytes(std::span(purpose))));
  size_t kept = tag.size() - end.size();
  while (kept > 0 && (purpose[kept] & 0xc0) == 0x80) --kept;  // Not inside a UTF-8 character.
  return tag_of(std::string(purpose.substr(0, kept)) + end);
}

bool Call::uneven() const {
  return kind == GALLOP_ALL_GATHER || kind == GALLOP_GATHER || kind == GALLOP_BROADCAST_VALUE ||
         kind == GALLOP_ALL_GATHER_VALUES;
}

bool Call::has_tensor() const { return kind != GALLOP_BARRIER && kind != GALLOP_END_OF_BACKWARD; }

bool Call::is_transfer() const { return kind == GALLOP_SEND || kind == GALLOP_RECV; }

bool Call::reduces() const {
  return kind == GALLOP_ALL_REDUCE || kind == GALLOP_REDUCE || kind == GALLOP_REDUCE_SCATTER ||
         kind == GALLOP_ALL_REDUCE_FLOATS;
}

bool Call::rooted() const {
  return kind == GALLOP_REDUCE || kind == GALLOP_BROADCAST || kind == GALLOP_GATHER ||
         kind == GALLOP_SCATTER || kind == GALLOP_BROADCAST_VALUE;
}

bool Call::same_payload(const Call& other) const {
  if (tag != other.tag) return false;
  if (dtype != other.dtype || device != other.device || sparse != other.sparse) return false;
  return uneven() ||
         (dims == other.dims && numel == other.numel && std::ranges::equal(shape, other.shape));
}

bool Call::matches(const Call& other) const {
  return kind == other.kind && op == other.op && root == other.root && same_payload(other);
}

std::string Call::describe() const {
  std::string text = name_of(kKindNames, kind) + "(";
  const auto add = [&](const std::string& argument) {
    text += (text.back() == '(' ? "" : ", ") + argument;
  };
  if (has_tensor() && kind != GALLOP_BROADCAST_VALUE && kind != GALLOP_ALL_GATHER_VALUES) {
    add(describe_tensor(*this));
  }
  if (reduces()) add(name_of(kOpNames, op));
  if (rooted()) add("root " + std::to_string(root));
  if (kind == GALLOP_SEND) add("to " + std::to_string(root));
  if (kind == GALLOP_RECV) add("from " + std::to_string(root));
  const std::string purpose(tag.begin(), std::ranges::find(tag, '\0'));
  return text + (purpose.empty() ? ")" : ") for " + purpose);
}

Mismatch::Mismatch(int64_t rank_a, const Call& a, int64_t rank_b, const Call& b)
    : std::runtime_error("rank " + std::to_string(rank_a) + " called " + describe_beside(a, b) +
                         " but rank " + std::to_string(rank_b) + " called " +
                         describe_beside(b, a)) {}

void verify(const std::vector<Call>& calls, const std::vector<int64_t>& global_ranks) {
  for (const Call& call : calls) {
    if (call.journal != calls[0].journal) throw JournalsDiffer();
  }
  for (size_t r = 1; r < calls.size(); ++r) {
    if (!calls[0].matches(calls[r])) {
      throw Mismatch(global_ranks[0], calls[0], global_ranks[r], calls[r]);
    }
  }
}

}  // namespace gallop::dist
