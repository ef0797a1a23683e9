// Python's t[...] and t[...] = value.
#include <ATen/TensorIndexing.h>

#include <variant>

#include "core/binding.h"

namespace gallop::core {
namespace {

using at::indexing::TensorIndex;

// A slice is a list of its start, stop and step, and an ellipsis is a string.
TensorIndex read_index(Reader& in) {
  switch (in.peek()) {
    case GALLOP_NONE:
      in.take_none();
      return at::indexing::None;
    case GALLOP_BOOL:
      return in.read<bool>();
    case GALLOP_INT:
      return in.read<int64_t>();
    case GALLOP_STRING:
      in.read_string();
      return at::indexing::Ellipsis;
    case GALLOP_LIST: {
      const auto slice = in.read<std::vector<int64_t>>();
      return at::indexing::Slice(slice.at(0), slice.at(1), slice.at(2));
    }
    default:
      return in.read<at::Tensor>();
  }
}

struct Indices {
  explicit Indices(Reader& in) {
    int ellipses = 0;
    for (uint64_t n = in.take(GALLOP_LIST); n > 0; --n) {
      list.push_back(read_index(in));
      ellipses += list.back().is_ellipsis();
    }
    TORCH_CHECK(ellipses <= 1, "an index can have only one Ellipsis");
    if (list.empty()) list.emplace_back(at::indexing::Ellipsis);
  }
  static std::string wire_type() { return "[]any"; }

  std::vector<TensorIndex> list;
};

struct TensorOrNumber {
  explicit TensorOrNumber(Reader& in) {
    if (in.peek() == GALLOP_TENSOR) {
      value = in.read<at::Tensor>();
    } else {
      value = in.read<at::Scalar>();
    }
  }
  static std::string wire_type() { return "any"; }

  std::variant<at::Tensor, at::Scalar> value;
};

const Definitions kIndexingFunctions{[] {
  define("tensor.index",
         [](const at::Tensor& t, const Indices& indices) { return t.index(indices.list); });
  define("tensor.set_index",
         [](at::Tensor t, const Indices& indices, const TensorOrNumber& source) {
           std::visit([&](const auto& value) { t.index_put_(indices.list, value); }, source.value);
         });
}};

}  // namespace
}  // namespace gallop::core
