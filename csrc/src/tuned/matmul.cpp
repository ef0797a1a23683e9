// Matrix products, where libtorch picks a slow library for this CPU:
//
//   - float32 goes to gemm.cpp on AMD's processors that have AVX-512, where MKL is slower.
//   - 16-bit floats are multiplied as float32 where the CPU has no instructions for them. The stock
//     kernels also sum in float32 and round once, but convert inside their innermost loop.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ceil_div.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm_cpu_dispatch.h>

#include <atomic>

#include "core/binding.h"
#include "tuned/gemm.h"
#include "tuned/loops.h"
#include "tuned/overrides.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace gallop::tuned {
namespace {

using at::Tensor;

struct Processor {
  bool amd = false, lacks_bfloat16 = false, lacks_float16 = false;
};

const Processor kProcessor = [] {
  Processor p;
#ifdef __x86_64__
  unsigned a = 0, b = 0, c = 0, d = 0;
  p.amd = __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx;
  p.lacks_float16 = !__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d >> 23 & 1) == 0;
  p.lacks_bfloat16 = !__get_cpuid_count(7, 1, &a, &b, &c, &d) || (a >> 5 & 1) == 0;
#endif
  return p;
}();

// Lets tests take every path on any CPU.
std::atomic<bool> forced{false};

// Whether a and b have `dims` dimensions that fit, and so many products that a detour pays.
bool is_large_product(const Tensor& a, const Tensor& b, int64_t dims, double products) {
  constexpr int64_t kThinnest = 8;  // the stock kernels have good paths for vectors
  return a.dim() == dims && b.dim() == dims && a.size(-1) == b.size(-2) && b.is_cpu() &&
         a.is_cpu() && a.scalar_type() == b.scalar_type() &&
         std::min({a.size(-2), a.size(-1), b.size(-1)}) >= kThinnest &&
         static_cast<double>(a.numel()) * static_cast<double>(b.size(-1)) >= products;
}

bool takes_gemm(const Tensor& a, const Tensor& b) {
  return ((kProcessor.amd && at::hasMKL()) || forced) && enabled() &&
         a.scalar_type() == at::kFloat && is_large_product(a, b, 2, 0x1p22) && gemm::is_supported();
}

bool takes_float32(const Tensor& a, const Tensor& b, int64_t dims) {
  const bool slow = (a.scalar_type() == at::kBFloat16 && (kProcessor.lacks_bfloat16 || forced)) ||
                    (a.scalar_type() == at::kHalf && (kProcessor.lacks_float16 || forced));
  return slow && enabled() && is_large_product(a, b, dims, 0x1p18);
}

// Returns t, or a copy if it is stored neither by rows nor by columns.
Tensor with_unit_stride(const Tensor& t) {
  return t.stride(0) == 1 || t.stride(1) == 1 ? t : t.contiguous();
}

gemm::View<const float> view_of(const Tensor& t) {
  return {t.const_data_ptr<float>(), t.stride(0), t.stride(1)};
}

// Divides a result among threads, in rectangles of one size.
struct Grid {
  int64_t height, width;
  int64_t down, across;  // how many rectangles
};

// Each thread copies all the rows of a and the columns of b that it needs, so of two rectangles
// with one area the squarer is the cheaper.
Grid best_grid(int64_t rows, int64_t columns, int64_t threads) {
  constexpr int64_t kCopyCost = 16;  // of an element, in multiplications
  const auto cost = [](const Grid& g) {
    return g.height * g.width + kCopyCost * (g.height + g.width);
  };
  Grid best{rows, columns, 1, 1};
  for (int64_t across = 1; across <= threads; ++across) {
    Grid g{};
    g.height = at::round_up(at::ceil_div(rows, threads / across), gemm::kTileRows);
    g.width = at::round_up(at::ceil_div(columns, across), gemm::kTileColumns);
    g.down = at::ceil_div(rows, g.height);
    g.across = at::ceil_div(columns, g.width);
    if (cost(g) < cost(best)) best = g;
  }
  return best;
}

// Returns a × b + bias. The bias may be undefined.
Tensor multiply(const Tensor& any_a, const Tensor& any_b, const Tensor& bias) {
  const Tensor a = with_unit_stride(any_a), b = with_unit_stride(any_b);
  const Tensor result = at::empty({a.size(0), b.size(1)}, a.options());
  gemm::Product p{a.size(0),
                  a.size(1),
                  b.size(1),
                  view_of(a),
                  view_of(b),
                  {},
                  {result.mutable_data_ptr<float>(), b.size(1), 1}};
  if (bias.defined()) {
    p.addend = view_of(bias.expand_as(result));
    if (p.addend.column_stride != 1) p.addend = view_of(result.copy_(bias));
  }
  const Grid grid = best_grid(p.rows, p.columns, at::get_num_threads());
  const int64_t tasks = grid.down * grid.across;
  const int64_t scratch_each = gemm::scratch_size(p.part(0, grid.height, 0, grid.width));
  const Tensor scratch = at::empty({tasks, scratch_each}, a.options());
  float* const scratch_data = scratch.mutable_data_ptr<float>();
  parallel_for(tasks, tasks > 1 ? a.numel() * p.columns : 0, [&](int64_t n) {
    const int64_t row = n / grid.across * grid.height, column = n % grid.across * grid.width;
    gemm::multiply(p.part(row, grid.height, column, grid.width), scratch_data + n * scratch_each);
  });
  return result;
}

Tensor mm(const Tensor& a, const Tensor& b) {
  if (takes_float32(a, b, 2)) return tuned::mm(a.to(at::kFloat), b.to(at::kFloat)).to(a.dtype());
  return takes_gemm(a, b) ? multiply(a, b, Tensor()) : at::cpu::mm(a, b);
}

bool is_one(const at::Scalar& s) { return !s.isComplex() && s.toDouble() == 1; }

Tensor addmm(const Tensor& bias, const Tensor& a, const Tensor& b, const at::Scalar& beta,
             const at::Scalar& alpha) {
  const bool widen = takes_float32(a, b, 2);
  if (!(widen || takes_gemm(a, b)) || !is_one(beta) || !is_one(alpha) || !bias.is_cpu() ||
      bias.dtype() != a.dtype() || !at::is_expandable_to(bias.sizes(), {a.size(0), b.size(1)})) {
    return at::cpu::addmm(bias, a, b, beta, alpha);
  }
  if (widen) {
    return tuned::addmm(bias.to(at::kFloat), a.to(at::kFloat), b.to(at::kFloat), 1, 1)
        .to(a.dtype());
  }
  return multiply(a, b, bias);
}

Tensor bmm(const Tensor& a, const Tensor& b) {
  if (!takes_float32(a, b, 3)) return at::cpu::bmm(a, b);
  return at::cpu::bmm(a.to(at::kFloat), b.to(at::kFloat)).to(a.dtype());
}

const Overrides kMatmulKernels{[](torch::Library& aten) {
  aten.impl("mm", TORCH_FN(mm));
  aten.impl("addmm", TORCH_FN(addmm));
  aten.impl("bmm", TORCH_FN(bmm));
}};

const Definitions kMatmulFunctions{[] {
  define("tuned.force_matmul", [](bool on) {
    forced = on;
    return gemm::is_supported();
  });
}};

}  // namespace
}  // namespace gallop::tuned
