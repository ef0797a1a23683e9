// The usual blocked product. A block of b is copied into panels that stay in the second-level
// cache, and each few rows of a are multiplied with those, a tile of the result in registers.
//
// oneDNN has such a kernel, but compiles it anew for each shape, which takes longer than a
// middling product and keeps memory for good. Using it only for shapes that recur would make a
// result's bits depend on what the process had computed before, and so break exact resume.
#include "tuned/gemm.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace gallop::tuned {
namespace gemm {
namespace {

constexpr int64_t kLanes = 16;
// A block of b is half of the 1 MiB cache that each core of these processors has.
constexpr int64_t kBlockDepth = 512, kBlockColumns = 256;
// An a that is stored by columns is transposed this many rows at a time: whole tiles and vectors.
constexpr int64_t kBlockRows = 48;
// Rows a power of two apart would compete for the same few lines of the first-level cache.
constexpr int64_t kTransposedStride = kBlockDepth + kLanes;

constexpr int64_t ceil_div(int64_t n, int64_t by) { return (n + by - 1) / by; }

int64_t panels_size(const Product& p) {
  return std::min(p.depth, kBlockDepth) * kTileColumns *
         ceil_div(std::min(p.columns, kBlockColumns), kTileColumns);
}

}  // namespace

int64_t scratch_size(const Product& p) {
  return panels_size(p) + (p.a.column_stride == 1 ? 0 : kBlockRows * kTransposedStride);
}

#ifdef __x86_64__

#define GALLOP_AVX512 [[gnu::target("avx512f")]]

namespace {

// Selects the first `count` lanes. A lane that is not selected is never read, and loads as zero.
__mmask16 first_lanes(int64_t count) {
  return static_cast<__mmask16>((1 << std::clamp<int64_t>(count, 0, kLanes)) - 1);
}

// Transposes up to 16 × 16 elements, and pads the rows that it writes with zeros.
GALLOP_AVX512 inline void transpose_square(const float* from, int64_t from_stride, int64_t rows,
                                           int64_t columns, float* to, int64_t to_stride) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  const __mmask16 present = first_lanes(columns);
  __m512 v[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    v[i] = i < rows ? _mm512_maskz_loadu_ps(present, from + i * from_stride) : _mm512_setzero_ps();
  }
  // Each riffle of the upper and lower halves rotates an element's 8-bit position by one bit.
#pragma GCC unroll 4
  for (int riffle = 0; riffle < 4; ++riffle) {
    __m512 next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = _mm512_permutex2var_ps(v[i], low, v[i + kLanes / 2]);
      next[2 * i + 1] = _mm512_permutex2var_ps(v[i], high, v[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) v[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i < columns) _mm512_store_ps(to + i * to_stride, v[i]);
  }
}

GALLOP_AVX512 void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                             float* to, int64_t to_stride) {
  for (int64_t i = 0; i < rows; i += kLanes) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      transpose_square(from + i * from_stride + j, from_stride, rows - i, columns - j,
                       to + j * to_stride + i, to_stride);
    }
  }
}

// Copies a block of b into panels of kTileColumns, in which each row follows the last.
GALLOP_AVX512 void pack(View<const float> b, int64_t depth, int64_t columns, float* panels) {
  if (b.column_stride != 1) {
    for (int64_t j = 0; j < columns; j += kTileColumns) {
      transpose(b.from(0, j).data, b.column_stride, std::min(kTileColumns, columns - j), depth,
                panels + j * depth, kTileColumns);
    }
    return;
  }
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      const int64_t in_panel = j % kTileColumns;
      _mm512_store_ps(panels + (j - in_panel) * depth + k * kTileColumns + in_panel,
                      _mm512_maskz_loadu_ps(first_lanes(columns - j), b.from(k, j).data));
    }
  }
}

// Computes one tile, whose a is stored by rows and whose b is a panel. The largest one takes 24 of
// the 32 registers for its sums, and loads 10 values for each 24 multiplications.
template <int kRows, int kVectors>
GALLOP_AVX512 void tile(const Product& p) {
  __m512 sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = _mm512_setzero_ps();
      __builtin_prefetch(p.result.from(i, j * kLanes).data, /*for writing*/ 1);
    }
  }
  const float* a = p.a.data;
  const float* b = p.b.data;
  for (const float* end = a + p.depth; a != end; ++a, b += kTileColumns) {
    __m512 row[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) row[j] = _mm512_load_ps(b + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const __m512 factor = _mm512_set1_ps(a[i * p.a.row_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = _mm512_fmadd_ps(factor, row[j], sums[i][j]);
    }
  }
  const View<const float> addend = p.addend;
  const View<float> result = p.result;
  const __mmask16 last = first_lanes(p.columns - (kVectors - 1) * kLanes);
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const __mmask16 present = j == kVectors - 1 ? last : 0xffff;
      __m512 sum = sums[i][j];
      if (addend.data != nullptr) {
        const float* more = addend.data + i * addend.row_stride + j * kLanes;
        sum = _mm512_add_ps(sum, _mm512_maskz_loadu_ps(present, more));
      }
      _mm512_mask_storeu_ps(result.data + i * result.row_stride + j * kLanes, present, sum);
    }
  }
}

template <int kRows>
constexpr std::array kTilesOf{tile<kRows, 1>, tile<kRows, 2>, tile<kRows, 3>, tile<kRows, 4>};
constexpr std::array kTiles{kTilesOf<1>, kTilesOf<2>, kTilesOf<3>,
                            kTilesOf<4>, kTilesOf<5>, kTilesOf<6>};

// The a of `block` is stored by rows, and its b has been packed into `panels`.
void multiply_block(const Product& block, const float* panels) {
  for (int64_t i = 0; i < block.rows; i += kTileRows) {
    for (int64_t j = 0; j < block.columns; j += kTileColumns) {
      Product part = block.part(i, kTileRows, j, kTileColumns);
      part.b.data = panels + j * block.depth;
      kTiles[part.rows - 1][(part.columns - 1) / kLanes](part);
    }
  }
}

}  // namespace

bool is_supported() { return __builtin_cpu_supports("avx512f"); }

void multiply(const Product& p, float* scratch) {
  float* const panels = scratch;
  float* const transposed = scratch + panels_size(p);
  const int64_t step = ceil_div(p.depth, ceil_div(p.depth, kBlockDepth));  // no thin last block
  for (int64_t j = 0; j < p.columns; j += kBlockColumns) {
    for (int64_t k = 0; k < p.depth; k += step) {
      Product block = p.part(0, p.rows, j, kBlockColumns);
      block.depth = std::min(step, p.depth - k);
      block.a = block.a.from(0, k);
      if (k > 0) block.addend = {block.result.data, block.result.row_stride, 1};
      pack(block.b.from(k, 0), block.depth, block.columns, panels);
      for (int64_t i = 0; i < p.rows; i += kBlockRows) {
        Product rows = block.part(i, kBlockRows, 0, block.columns);
        if (rows.a.column_stride != 1) {
          transpose(rows.a.data, rows.a.column_stride, rows.depth, rows.rows, transposed,
                    kTransposedStride);
          rows.a = {transposed, kTransposedStride, 1};
        }
        multiply_block(rows, panels);
      }
    }
  }
}

#else

bool is_supported() { return false; }

void multiply(const Product&, float*) { std::abort(); }

#endif

}  // namespace gemm
}  // namespace gallop::tuned
