// A tensor that stands for a function of others, which Go computes at each use.
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include "compat/storage.h"
#include "core/binding.h"
#include "lazy/source.h"

namespace gallop::lazy {
namespace {

class Parametrization : public Source {
 public:
  explicit Parametrization(Callback compute) : compute_(std::move(compute)) {}

  at::Tensor substitute() override { return compute_.call<at::Tensor>(); }
  void acquire(const c10::Storage&) override { TORCH_CHECK(false, absence()); }

 private:
  const char* absence() const override {
    return "a parametrised tensor has no memory of its own: Clone it first";
  }

  const Callback compute_;
};

const Definitions kParametrizationFunctions{[] {
  define("lazy.parametrize", [](const std::vector<int64_t>& shape, at::ScalarType dtype,
                                at::Device device, Callback compute) {
    const c10::Storage storage =
        compat::hollow_storage(at::empty({0}, at::device(device)),
                               c10::multiply_integers(shape) * c10::elementSize(dtype));
    std::make_shared<Parametrization>(std::move(compute))->attach(storage);
    return view_of(storage, dtype, shape, c10::contiguous_strides(shape), 0);
  });
}};

}  // namespace
}  // namespace gallop::lazy
