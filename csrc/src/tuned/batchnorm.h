// The two passes of batch normalisation for which ATen has no fast CPU kernel. SyncBatchNorm uses
// both, and the tuned native_batch_norm the first.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "tuned/loops.h"

namespace gallop::tuned {

// At -O2, a loop becomes vector instructions if its length is a multiple of this, and its pointers
// are restricted arguments.
constexpr int kLanes = 16;

// A dense tensor's memory as [outer, channels, inner]. With channels last, inner is 1.
struct Extent {
  explicit Extent(const at::Tensor& x)
      : channels(x.size(1)),
        inner(x.is_contiguous() ? c10::multiply_integers(x.sizes().slice(2)) : 1),
        outer(x.numel() / (channels * inner)) {}

  int64_t channels, inner, outer;
};

template <class T>
double widen(T value) {
  return static_cast<at::opmath_type<T>>(value);
}

// Adds each x - shift, and its square, to a sum of its own.
template <class T>
GALLOP_VECTORIZED void sum_row(const T* __restrict x, int64_t count,
                               const double* __restrict shifts, double* __restrict sums,
                               double* __restrict squares) {
  const int64_t whole = count / kLanes * kLanes;
  const auto add = [&](int64_t i) {
    const double d = widen(x[i]) - shifts[i];
    sums[i] += d;
    squares[i] += d * d;
  };
  for (int64_t i = 0; i < whole; ++i) add(i);
  for (int64_t i = whole; i < count; ++i) add(i);
}

// The two sums over one channel of a contiguous tensor.
template <class T>
void sum_channel(const T* x, Extent e, double shift, double& sum, double& square) {
  constexpr int64_t kWidth = 8 * kLanes;
  double shifts[kWidth], sums[kWidth] = {}, squares[kWidth] = {};
  std::ranges::fill(shifts, shift);
  for (int64_t n = 0; n < e.outer; ++n, x += e.channels * e.inner) {
    for (int64_t i = 0; i < e.inner; i += kWidth) {
      sum_row(x + i, std::min(kWidth, e.inner - i), shifts, sums, squares);
    }
  }
  sum = std::accumulate(sums, sums + kWidth, 0.0);
  square = std::accumulate(squares, squares + kWidth, 0.0);
}

// Writes each channel's mean, then its sum of squared deviations, in one pass. The sums are in
// double precision and start from a sample of the channel, so a large mean cancels nothing. Their
// order depends on the shape alone, not on the threads.
template <class T>
void moments(const at::Tensor& input, double* means, double* deviations) {
  const Extent e(input);
  const T* x = input.const_data_ptr<T>();
  const int64_t parts = e.inner > 1 ? 1 : std::clamp<int64_t>(e.outer / 256, 1, 64);
  std::vector<double> shifts(e.channels), sums(parts * e.channels), squares(sums.size());
  for (int64_t c = 0; c < e.channels; ++c) shifts[c] = widen(x[c * e.inner]);
  if (e.inner > 1) {
    parallel_for(e.channels, input.numel(), [&](int64_t c) {
      sum_channel(x + c * e.inner, e, shifts[c], sums[c], squares[c]);
    });
  } else {
    parallel_for(parts, input.numel(), [&](int64_t part) {
      for (int64_t n = e.outer * part / parts; n < e.outer * (part + 1) / parts; ++n) {
        sum_row(x + n * e.channels, e.channels, shifts.data(), &sums[part * e.channels],
                &squares[part * e.channels]);
      }
    });
  }
  const auto count = static_cast<double>(e.outer * e.inner);
  for (int64_t c = 0; c < e.channels; ++c) {
    for (int64_t part = 1; part < parts; ++part) {
      sums[c] += sums[part * e.channels + c];
      squares[c] += squares[part * e.channels + c];
    }
    means[c] = shifts[c] + sums[c] / count;
    deviations[c] = std::max(squares[c] - sums[c] * sums[c] / count, 0.0);
  }
}

// dx = a dy + b (x - mean) + c for one row. With kEach, each element is a channel of its own.
template <bool kEach, class T, class Math = at::opmath_type<T>>
GALLOP_VECTORIZED void gradient_row(T* __restrict dx, const T* __restrict dy, const T* __restrict x,
                                    int64_t count, const Math* __restrict terms, int64_t channels) {
  const int64_t whole = count / kLanes * kLanes;
  const auto write = [&](int64_t i) {
    const Math* t = terms + (kEach ? i : 0);
    dx[i] = t[0] * Math(dy[i]) + t[channels] * (Math(x[i]) - t[2 * channels]) + t[3 * channels];
  };
  for (int64_t i = 0; i < whole; ++i) write(i);
  for (int64_t i = whole; i < count; ++i) write(i);
}

// `terms` is [4, channels]: a, b, mean and c.
template <class T>
void input_gradient(const at::Tensor& dx, const at::Tensor& dy, const at::Tensor& x,
                    const at::Tensor& terms) {
  const Extent e(x);
  const auto* t = terms.const_data_ptr<at::opmath_type<T>>();
  T* out = dx.mutable_data_ptr<T>();
  const T* grad = dy.const_data_ptr<T>();
  const T* in = x.const_data_ptr<T>();
  parallel_for(e.inner > 1 ? e.outer * e.channels : e.outer, x.numel(), [&](int64_t row) {
    if (e.inner > 1) {
      const int64_t start = row * e.inner;
      gradient_row<false>(out + start, grad + start, in + start, e.inner, t + row % e.channels,
                          e.channels);
    } else {
      const int64_t start = row * e.channels;
      gradient_row<true>(out + start, grad + start, in + start, e.channels, t, e.channels);
    }
  });
}

}  // namespace gallop::tuned
