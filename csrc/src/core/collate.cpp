// Stacks samples by copying their bytes. at::stack first makes a view of each, which costs more
// than the copy when samples are small.
#include <ATen/ops/empty.h>

#include <cstring>

#include "compat/tensors.h"
#include "core/binding.h"

namespace gallop::core {
namespace {

bool is_plain_bytes(const at::Tensor& t) {
  return t.is_cpu() && t.layout() == at::kStrided && !t.is_nested() && !t.is_quantized() &&
         !t.requires_grad() && !t.is_conj() && !t.is_neg() && !compat::is_zero_tensor(t) &&
         t.has_storage() && t.is_contiguous() &&
         t.storage_offset() * t.itemsize() + t.nbytes() <= t.storage().nbytes();
}

// Gives nothing unless all the samples are plain and alike.
std::optional<at::Tensor> stack_plain(const std::vector<at::Tensor>& samples) {
  if (samples.empty()) return std::nullopt;
  const at::Tensor& first = samples.front();
  for (const at::Tensor& sample : samples) {
    if (!is_plain_bytes(sample) || sample.dtype() != first.dtype() ||
        sample.sizes() != first.sizes()) {
      return std::nullopt;
    }
  }
  std::vector<int64_t> shape = first.sizes().vec();
  shape.insert(shape.begin(), static_cast<int64_t>(samples.size()));
  at::Tensor stacked = at::empty(shape, first.options());
  if (const size_t size = first.nbytes(); size > 0) {
    auto* next = static_cast<char*>(stacked.mutable_data_ptr());
    for (const at::Tensor& sample : samples) {
      std::memcpy(next, sample.const_data_ptr(), size);
      next += size;
    }
  }
  return stacked;
}

const Definitions kCollateFunctions{[] { define("collate.stack_plain", stack_plain); }};

}  // namespace
}  // namespace gallop::core
