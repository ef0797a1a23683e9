// Python's t[...] and t[...] = value.
#define AT_PER_OPERATOR_HEADERS  // or the header below brings every operator
#include <ATen/TensorIndexing.h>

#include "binding.h"

namespace gallop {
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

std::vector<TensorIndex> read_indices(Reader& in) {
  std::vector<TensorIndex> indices;
  int ellipses = 0;
  for (uint64_t n = in.take(GALLOP_LIST); n > 0; --n) {
    ellipses += indices.emplace_back(read_index(in)).is_ellipsis();
  }
  TORCH_CHECK(ellipses <= 1, "an index can have only one Ellipsis");
  if (indices.empty()) indices.emplace_back(at::indexing::Ellipsis);
  return indices;
}

const Definitions kIndexingFunctions{[] {
  define_raw("tensor.index", [](Reader& in, Writer& out) {
    const auto tensor = in.read<at::Tensor>();
    out.write(tensor.index(read_indices(in)));
  });
  define_raw("tensor.set_index", [](Reader& in, Writer&) {
    auto tensor = in.read<at::Tensor>();
    const auto indices = read_indices(in);
    if (in.peek() == GALLOP_TENSOR) {
      tensor.index_put_(indices, in.read<at::Tensor>());
    } else {
      tensor.index_put_(indices, in.read<at::Scalar>());
    }
  });
}};

}  // namespace
}  // namespace gallop
