// What the shim's own CPU kernels need to use every thread and wide vectors.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>

#include "compat/kernels.h"

// Compiles a function for AVX2 too, for the loader to pick where the CPU has it. Without FMA, that
// gives the same bits as SSE2. Such a function must not throw.
#if defined(__x86_64__) && !defined(__clang__)
#define GALLOP_VECTORIZED [[gnu::target_clones("avx2", "default")]]
#else
#define GALLOP_VECTORIZED [[gnu::noinline]]
#endif

namespace gallop::tuned {

// Runs tasks on libtorch's threads. at::parallel_for would not, as the shim links no OpenMP.
template <class Task>
void parallel_for(int64_t tasks, int64_t total_elements, const Task& task) {
  if (total_elements < compat::kGrainSize || at::get_num_threads() == 1) {
    for (int64_t n = 0; n < tasks; ++n) task(n);
    return;
  }
  const at::Tensor numbers = at::arange(tasks, at::kLong);
  at::TensorIteratorConfig().add_const_input(numbers).build().for_each(
      [&](char** data, const int64_t*, int64_t count, int64_t) {
        for (int64_t n = 0; n < count; ++n) task(reinterpret_cast<int64_t*>(data[0])[n]);
      },
      /*grain_size=*/1);
}

}  // namespace gallop::tuned
