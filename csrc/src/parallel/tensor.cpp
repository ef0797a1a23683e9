// The two collectives of tensor parallelism, as functions that autograd knows.
//
// Between a layer that is split by columns and one that is split by rows, each rank has a part of
// the activations. Elsewhere all have the same. Sums over the ranks join the two: of the input's
// gradient where the split begins, and of the output where it ends.
#include <torch/csrc/autograd/custom_function.h>

#include "core/binding.h"
#include "dist/communicator.h"

namespace gallop::parallel {
namespace {

using torch::autograd::AutogradContext;

struct Border : torch::CustomClassHolder {
  Border(std::shared_ptr<dist::Communicator> group, std::string layer)
      : group(std::move(group)), layer(std::move(layer)) {}

  at::Tensor sum(const at::Tensor& t, const std::string& what) const {
    const at::Tensor total = t.clone(at::MemoryFormat::Contiguous);
    group->run(group->update_request(what + layer, GALLOP_ALL_REDUCE, {total}));
    return total;
  }

  const std::shared_ptr<dist::Communicator> group;
  const std::string layer;
};

using BorderPtr = c10::intrusive_ptr<Border>;

struct EnterSplit : torch::autograd::Function<EnterSplit> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x, const BorderPtr& border) {
    ctx->saved_data["border"] = c10::IValue::make_capsule(border);
    return x.view_as(x);
  }

  static dist::Tensors backward(AutogradContext* ctx, const dist::Tensors& grads) {
    TORCH_CHECK(!c10::GradMode::is_enabled(), "tensor parallelism has no second derivative");
    const auto border =
        c10::static_intrusive_pointer_cast<Border>(ctx->saved_data.at("border").toCapsule());
    return {border->sum(grads[0], "the input gradient of "), {}};
  }
};

struct LeaveSplit : torch::autograd::Function<LeaveSplit> {
  static at::Tensor forward(AutogradContext*, const at::Tensor& x, const BorderPtr& border) {
    return border->sum(x, "the output of ");
  }

  static dist::Tensors backward(AutogradContext*, const dist::Tensors& grads) {
    return {grads[0], {}};
  }
};

const Definitions kTensorParallelFunctions{[] {
  define("parallel.enter", [](dist::GroupRef group, const std::string& layer, const at::Tensor& x) {
    return EnterSplit::apply(x, c10::make_intrusive<Border>(group, layer));
  });
  define("parallel.leave", [](dist::GroupRef group, const std::string& layer, const at::Tensor& x) {
    return LeaveSplit::apply(x, c10::make_intrusive<Border>(group, layer));
  });
}};

}  // namespace
}  // namespace gallop::parallel
