// A float32 matrix product in AVX-512, on one thread.
#pragma once

#include <algorithm>
#include <cstdint>

namespace gallop::tuned {
namespace gemm {

template <class Float>
struct View {
  Float* data;
  int64_t row_stride, column_stride;

  // The part that begins at this element.
  View from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// result = a × b + addend, where a has `rows` × `depth` elements and b `depth` × `columns`. One
// stride of a, and one of b, must be 1, as must the column strides of the others.
struct Product {
  int64_t rows, depth, columns;
  View<const float> a, b;
  View<const float> addend;  // may be all zeros for none, or be the result
  View<float> result;

  // The product for a rectangle of the result, which is cut off at the result's edges.
  Product part(int64_t row, int64_t height, int64_t column, int64_t width) const {
    return {std::min(height, rows - row),
            depth,
            std::min(width, columns - column),
            a.from(row, 0),
            b.from(0, column),
            addend.from(row, column),
            result.from(row, column)};
  }
};

// The result is computed in tiles of this size, so threads should divide it at their edges.
constexpr int64_t kTileRows = 6, kTileColumns = 64;

// Whether this CPU can run multiply.
bool is_supported();

// How many floats multiply needs to work in. They must begin at a multiple of 64 bytes.
int64_t scratch_size(const Product& p);

// The order in which an element's terms are added depends on `depth` alone. So its bits are the
// same however the result is divided among threads, and whatever else is in the batch.
void multiply(const Product& p, float* scratch);

}  // namespace gemm
}  // namespace gallop::tuned
