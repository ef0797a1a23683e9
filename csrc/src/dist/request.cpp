#include "dist/request.h"

#include <ATen/MemoryOverlap.h>

#include <algorithm>

#include "compat/tensors.h"
#include "lazy/deferred.h"
#include "lazy/source.h"

namespace gallop::dist {
namespace {

void check_tensor(const at::Tensor& t, bool may_be_sparse) {
  TORCH_CHECK(t.defined(), "the tensor is nil");
  TORCH_CHECK(!t.is_meta() && !compat::is_zero_tensor(t), "the tensor has no data");
  TORCH_CHECK(!t.is_nested() && !t.is_quantized() &&
                  (t.layout() == at::kStrided || (may_be_sparse && t.is_sparse())),
              "the tensor must be dense; only AllReduce with Sum takes a sparse (COO) one");
}

void check_reduction(const Call& call) {
  const c10::ScalarType t = call.dtype;
  if (t == at::kComplexFloat || t == at::kComplexDouble) {
    TORCH_CHECK(call.op == GALLOP_SUM || call.op == GALLOP_AVERAGE,
                "complex tensors can only be summed or averaged");
    return;
  }
  const bool real = t == at::kFloat || t == at::kDouble || t == at::kHalf || t == at::kBFloat16;
  const bool whole =
      t == at::kBool || t == at::kByte || t == at::kChar || t == at::kInt || t == at::kLong;
  TORCH_CHECK(real || whole, "cannot reduce ", t, " tensors; convert to float32 or int64 first");
  TORCH_CHECK(real || call.op != GALLOP_AVERAGE, "cannot average ", t,
              " tensors; convert to a floating-point dtype, or use Sum");
}

void check_parts(c10::ArrayRef<at::Tensor> parts, int size) {
  TORCH_CHECK(parts.size() == static_cast<size_t>(size), "got ", parts.size(), " parts for ", size,
              " ranks; pass one for each rank");
}

void check_multiple(const at::Tensor& whole, const at::Tensor& part, int size) {
  TORCH_CHECK(whole.numel() == part.numel() * size, "the whole has ", whole.numel(),
              " elements, but ", size, " parts of ", part.numel(), " make ", part.numel() * size);
}

bool writes_first(Kind kind, bool is_root) {
  switch (kind) {
    case GALLOP_ALL_REDUCE:
    case GALLOP_ALL_GATHER_INTO:
    case GALLOP_SCATTER:
    case GALLOP_REDUCE_SCATTER:
    case GALLOP_RECV:
      return true;
    case GALLOP_REDUCE:
      return is_root;
    case GALLOP_BROADCAST:
      return !is_root;
    default:
      return false;
  }
}

}  // namespace

Request::Request(Kind kind, Tensors arguments, Op op, int64_t root, int rank, int size)
    : tensors(std::move(arguments)) {
  TORCH_CHECK(root >= 0 && root < size, "there is no rank ", root, " in a group of ", size);
  call.kind = kind;
  call.op = op;
  call.root = static_cast<int32_t>(root);
  if (!call.has_tensor()) return;
  if (kind == GALLOP_ALL_TO_ALL) check_parts(tensors, size);

  const at::Tensor& first = tensors.at(0);
  for (const at::Tensor& t : tensors) {
    check_tensor(t, kind == GALLOP_ALL_REDUCE && op == GALLOP_SUM);
    TORCH_CHECK(t.scalar_type() == first.scalar_type() && t.device() == first.device(),
                "the tensors must have one dtype and device, but there are ", first.scalar_type(),
                " on ", first.device(), " and ", t.scalar_type(), " on ", t.device());
  }
  if (!first.is_sparse() && writes_first(kind, root == rank)) at::assert_no_internal_overlap(first);

  const at::Tensor& shown =
      kind == GALLOP_ALL_GATHER_INTO || kind == GALLOP_REDUCE_SCATTER ? tensors.at(1) : first;
  call.dtype = shown.scalar_type();
  call.device = shown.device().type();
  call.sparse = shown.is_sparse();
  call.dims = static_cast<int16_t>(shown.dim());
  call.numel = shown.numel();
  std::copy_n(shown.sizes().begin(), std::min<int>(call.dims, Call::kMaxDims), call.shape);
  if (call.reduces()) check_reduction(call);

  switch (kind) {
    case GALLOP_ALL_GATHER:
    case GALLOP_GATHER:
      TORCH_CHECK(call.dims <= Call::kMaxDims, "cannot gather a tensor of more than ",
                  Call::kMaxDims, " dimensions; flatten it first");
      break;
    case GALLOP_ALL_GATHER_INTO:
      check_multiple(first, shown, size);
      break;
    case GALLOP_REDUCE_SCATTER:
      check_multiple(shown, first, size);
      break;
    case GALLOP_SCATTER:
      if (root == rank) check_parts(c10::ArrayRef(tensors).slice(1), size);
      for (const at::Tensor& t : tensors) {
        TORCH_CHECK(t.sizes() == first.sizes(), "a part has shape ", t.sizes(),
                    " but the output has ", first.sizes());
      }
      break;
    case GALLOP_ALL_TO_ALL:
      for (const at::Tensor& t : tensors) {
        TORCH_CHECK(t.dim() > 0, "a part has no dimensions; reshape it to one row");
        TORCH_CHECK(t.sizes().slice(1) == first.sizes().slice(1), "parts of shapes ", first.sizes(),
                    " and ", t.sizes(), " differ in more than their first dimension");
      }
      call.shape[0] = -1;  // It differs between the parts.
      call.numel = -1;
      break;
    case GALLOP_SEND:
    case GALLOP_RECV:
      TORCH_CHECK(root != rank, "rank ", rank, " cannot exchange a tensor with itself");
      break;
    default:
      break;
  }
}

Staged::Staged(const at::Tensor& tensor, c10::Device device) : original_(tensor), dense_(tensor) {
  lazy::materialize(dense_);
  if (lazy::source_of(dense_)) dense_ = dense_.clone();  // It has no memory of its own.
  if (dense_.device() != device) dense_ = dense_.to(device);
  if (dense_.is_sparse()) return;
  if (dense_.is_conj() || dense_.is_neg()) dense_ = dense_.resolve_conj().resolve_neg();
  dense_ = dense_.contiguous();
}

void Staged::write_back() const {
  if (!dense_.is_same(original_)) original_.copy_(dense_);
}

at::Tensor copy_of(const void* data, size_t size) {
  at::Tensor t = at::empty({static_cast<int64_t>(size)}, at::kByte);
  if (size > 0) std::memcpy(t.data_ptr(), data, size);
  return t;
}

at::Tensor as_bytes(const at::Tensor& dense) {
  // A dense tensor of one element or none may have any stride, which view(dtype) refuses.
  return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
}

}  // namespace gallop::dist
