// A say in how autograd keeps the tensors that it saves for a backward pass.
#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <memory>

namespace gallop::compat {

// Makes autograd call kMakeHooks for each tensor that it saves. Null hooks keep the tensor as it
// is.
//
// libtorch's stack of default hooks holds Python objects only. But it asks the engine to wrap them,
// so this replaces the engine, as PyTorch's Python bindings do. It must precede any backward pass.
template <std::unique_ptr<torch::autograd::SavedVariableHooks> (*kMakeHooks)()>
void install_saved_tensor_hooks() {
  struct Engine : torch::autograd::Engine {
    std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks()
        override {
      return kMakeHooks();
    }
  };
  torch::autograd::set_default_engine_stub([]() -> torch::autograd::Engine& {
    static auto* engine = new Engine;
    return *engine;
  });
}

}  // namespace gallop::compat
