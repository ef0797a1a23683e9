// Autograd functions whose forward and backward passes are written in Go.
#include <torch/csrc/autograd/custom_function.h>

#include "core/binding.h"

namespace gallop::autograd {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using Tensors = std::vector<Tensor>;
using MaybeTensors = std::vector<std::optional<Tensor>>;

// What a forward pass has said about its tensors. Go fills it in, so it holds no raw context.
struct Marks {
  Tensors saved, dirty, non_differentiable;
};

struct Backward : torch::CustomClassHolder {
  Backward(Callback run, size_t inputs) : run(std::move(run)), inputs(inputs) {}
  Callback run;
  size_t inputs;
};

struct Passes {
  Callback forward, backward;
  bool zero_grads;
};

// Inputs and outputs are all defined: Go keeps track of the nil ones.
struct GoFunction : torch::autograd::Function<GoFunction> {
  static Tensors forward(AutogradContext* ctx, at::TensorList inputs, const Passes* passes) {
    const auto marks = std::make_shared<Marks>();
    Tensors outputs = passes->forward.call<Tensors>(marks, inputs);
    ctx->save_for_backward(std::move(marks->saved));
    ctx->mark_dirty(marks->dirty);
    ctx->mark_non_differentiable(marks->non_differentiable);
    ctx->set_materialize_grads(passes->zero_grads);
    ctx->saved_data["backward"] =
        c10::IValue::make_capsule(c10::make_intrusive<Backward>(passes->backward, inputs.size()));
    return outputs;
  }

  static Tensors backward(AutogradContext* ctx, const Tensors& grads) {
    const auto pass =
        c10::static_intrusive_pointer_cast<Backward>(ctx->saved_data.at("backward").toCapsule());
    std::vector<int> needed;
    for (size_t i = 0; i < pass->inputs; ++i) needed.push_back(ctx->needs_input_grad(i));
    Tensors results = core::undefined_for_none(
        pass->run.call<MaybeTensors>(grads, ctx->get_saved_variables(), needed));
    results.emplace_back();  // for `passes`
    return results;
  }
};

const Definitions kFunctionFunctions{[] {
  define("function.apply",
         [](const Tensors& inputs, Callback forward, Callback backward, bool zero_grads) {
           const Passes passes{std::move(forward), std::move(backward), zero_grads};
           return GoFunction::apply(at::TensorList(inputs), &passes);
         });
  define("function.save", [](std::shared_ptr<Marks> marks, const MaybeTensors& tensors) {
    for (Tensor& t : core::undefined_for_none(tensors)) marks->saved.push_back(std::move(t));
  });
  define("function.mark_dirty", [](std::shared_ptr<Marks> marks, const Tensors& tensors) {
    marks->dirty.insert(marks->dirty.end(), tensors.begin(), tensors.end());
  });
  define("function.mark_non_differentiable",
         [](std::shared_ptr<Marks> marks, const Tensors& tensors) {
           Tensors& list = marks->non_differentiable;
           list.insert(list.end(), tensors.begin(), tensors.end());
         });
}};

}  // namespace
}  // namespace gallop::autograd
