// Which elements a tensor shows, so that weight files can store tied tensors once.
#include "binding.h"

namespace gallop {
namespace {

// Two live tensors of one dtype, shape and strides are the same view if these are equal.
auto view_of(const at::Tensor& tensor) {
  return std::tuple(reinterpret_cast<uintptr_t>(tensor.storage().unsafeGetStorageImpl()),
                    tensor.storage_offset(), tensor.is_conj(), tensor.is_neg());
}

const Definitions kViewsFunctions{
    [] { define("views.identity", [](const at::Tensor& t) { return view_of(t); }); }};

}  // namespace
}  // namespace gallop
