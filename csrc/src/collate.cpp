// Stacks samples by copying their bytes. at::stack first makes a view of each, which costs more
// than the copy when samples are small.
#include <ATen/ops/empty.h>

#include <cstring>

#include "binding.h"

namespace gallop {
namespace {

bool is_row_of_bytes(const at::Tensor& t) {
  return t.is_cpu() && t.layout() == at::kStrided && !t.is_nested() && !t.is_quantized() &&
         !t.requires_grad() && !t.is_conj() && !t.is_neg() && !t._is_zerotensor() &&
         t.has_storage() && t.is_contiguous() &&
         t.storage_offset() * t.itemsize() + t.nbytes() <= t.storage().nbytes();
}

// Gives nothing unless all the rows are plain and alike.
std::optional<at::Tensor> stack_plain(const std::vector<at::Tensor>& rows) {
  if (rows.empty()) return std::nullopt;
  const at::Tensor& first = rows.front();
  for (const at::Tensor& row : rows) {
    if (!is_row_of_bytes(row) || row.dtype() != first.dtype() || row.sizes() != first.sizes()) {
      return std::nullopt;
    }
  }
  std::vector<int64_t> shape = first.sizes().vec();
  shape.insert(shape.begin(), static_cast<int64_t>(rows.size()));
  at::Tensor stacked = at::empty(shape, first.options());
  if (const size_t size = first.nbytes(); size > 0) {
    auto* next = static_cast<char*>(stacked.mutable_data_ptr());
    for (const at::Tensor& row : rows) {
      std::memcpy(next, row.const_data_ptr(), size);
      next += size;
    }
  }
  return stacked;
}

const Definitions kCollateFunctions{[] {
  define("collate.stack_plain",
         [](const std::vector<at::Tensor>& rows) { return stack_plain(rows); });
}};

}  // namespace
}  // namespace gallop
