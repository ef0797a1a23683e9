#include "dist/combine.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Exception.h>
#include <c10/util/Half.h>

#include <cstring>
#include <type_traits>

namespace gallop::dist {
namespace {

// Going through a local block of fixed size lets the compiler vectorise although `out` may be one
// of the inputs.
template <typename T, typename F>
void zip(T* out, const T* a, const T* b, size_t n, F f) {
  constexpr size_t kBlock = 64 / sizeof(T);
  size_t i = 0;
  for (; i + kBlock <= n; i += kBlock) {
    T block[kBlock];
#pragma GCC unroll 16
    for (size_t j = 0; j < kBlock; ++j) block[j] = f(a[i + j], b[i + j]);
    std::memcpy(static_cast<void*>(out + i), block, sizeof block);
  }
  for (; i < n; ++i) out[i] = f(a[i], b[i]);
}

// Sums and products are computed as Wrapping: unsigned for integers, which may overflow.
template <typename T, typename Wrapping = T>
void combine_as(void* out_bytes, const void* a_bytes, const void* b_bytes, size_t bytes, Op op) {
  auto* out = static_cast<T*>(out_bytes);
  const auto* a = static_cast<const T*>(a_bytes);
  const auto* b = static_cast<const T*>(b_bytes);
  const size_t n = bytes / sizeof(T);
  switch (op) {
    case GALLOP_SUM:
    case GALLOP_AVERAGE:
      return zip(out, a, b, n, [](T x, T y) { return T(Wrapping(x) + Wrapping(y)); });
    case GALLOP_PRODUCT:
      return zip(out, a, b, n, [](T x, T y) { return T(Wrapping(x) * Wrapping(y)); });
    case GALLOP_MIN:
      return zip(out, a, b, n, [](T x, T y) { return y < x || y != y ? y : x; });
    case GALLOP_MAX:
      return zip(out, a, b, n, [](T x, T y) { return y > x || y != y ? y : x; });
  }
}

}  // namespace

void combine(void* out, const void* a, const void* b, size_t bytes, c10::ScalarType dtype, Op op) {
  switch (dtype) {
    case c10::kFloat:
      return combine_as<float>(out, a, b, bytes, op);
    case c10::kDouble:
      return combine_as<double>(out, a, b, bytes, op);
    case c10::kHalf:
      return combine_as<c10::Half>(out, a, b, bytes, op);
    case c10::kBFloat16:
      return combine_as<c10::BFloat16>(out, a, b, bytes, op);
    case c10::kBool:
    case c10::kByte:
      return combine_as<uint8_t>(out, a, b, bytes, op);
    case c10::kChar:
      return combine_as<int8_t, uint8_t>(out, a, b, bytes, op);
    case c10::kInt:
      return combine_as<int32_t, uint32_t>(out, a, b, bytes, op);
    case c10::kLong:
      return combine_as<int64_t, uint64_t>(out, a, b, bytes, op);
    default:
      TORCH_CHECK(false, "cannot reduce ", dtype);
  }
}

}  // namespace gallop::dist
