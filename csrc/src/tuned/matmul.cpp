// Matrix products, where libtorch picks a slow library for this CPU:
//
//   - float32 goes to oneDNN on AMD's processors that have AVX-512, which MKL does not use there.
//   - 16-bit floats are multiplied as float32 where the CPU has no instructions for them. The stock
//     kernels also sum in float32 and round once, but convert inside their innermost loop.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mm_cpu_dispatch.h>

#include <atomic>

#include "compat/kernels.h"
#include "core/binding.h"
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

// Not every libtorch and CPU gives a true float32 product there, so it must first get one right
// that needs every bit.
bool onednn_works() {
  static const bool works = [] {
    if (!compat::has_onednn_matmul() || !at::hasMKLDNN()) return false;
    constexpr float kFine = 1 + 0x1p-16f;
    const Tensor sum = at::full({64, 64}, 1, at::kFloat);
    try {
      compat::onednn_matmul(at::full({64, 64}, kFine, at::kFloat), sum.clone(), sum, 1);
    } catch (const std::exception&) {
      return false;
    }
    return sum.equal(at::full({64, 64}, 64 * kFine + 1, at::kFloat));
  }();
  return works;
}

bool takes_onednn(const Tensor& a, const Tensor& b) {
  return ((kProcessor.amd && at::hasMKL()) || forced) && enabled() &&
         a.scalar_type() == at::kFloat && is_large_product(a, b, 2, 0x1p22) && onednn_works();
}

bool takes_float32(const Tensor& a, const Tensor& b, int64_t dims) {
  const bool slow = (a.scalar_type() == at::kBFloat16 && (kProcessor.lacks_bfloat16 || forced)) ||
                    (a.scalar_type() == at::kHalf && (kProcessor.lacks_float16 || forced));
  return slow && enabled() && is_large_product(a, b, dims, 0x1p18);
}

// oneDNN is fast only on whole rows or whole columns.
Tensor dense(const Tensor& t) { return t.is_non_overlapping_and_dense() ? t : t.contiguous(); }

Tensor mm(const Tensor& a, const Tensor& b) {
  if (takes_float32(a, b, 2)) return tuned::mm(a.to(at::kFloat), b.to(at::kFloat)).to(a.dtype());
  if (!takes_onednn(a, b)) return at::cpu::mm(a, b);
  Tensor result = at::empty({a.size(0), b.size(1)}, a.options());
  compat::onednn_matmul(dense(a), dense(b), result, 0);
  return result;
}

bool is_one(const at::Scalar& s) { return !s.isComplex() && s.toDouble() == 1; }

Tensor addmm(const Tensor& bias, const Tensor& a, const Tensor& b, const at::Scalar& beta,
             const at::Scalar& alpha) {
  const bool widen = takes_float32(a, b, 2);
  if (!(widen || takes_onednn(a, b)) || !is_one(beta) || !is_one(alpha) || !bias.is_cpu() ||
      bias.dtype() != a.dtype() || !at::is_expandable_to(bias.sizes(), {a.size(0), b.size(1)})) {
    return at::cpu::addmm(bias, a, b, beta, alpha);
  }
  if (widen) {
    return tuned::addmm(bias.to(at::kFloat), a.to(at::kFloat), b.to(at::kFloat), 1, 1)
        .to(a.dtype());
  }
  Tensor result = at::empty({a.size(0), b.size(1)}, a.options()).copy_(bias);
  compat::onednn_matmul(dense(a), dense(b), result, 1);
  return result;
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
    return onednn_works();
  });
}};

}  // namespace
}  // namespace gallop::tuned
