// A tensor's node in the graph, and Go functions there that see and may replace its gradient.
//
// libtorch's own C++ hooks are not used: they cannot be added or removed while one runs, and their
// numbers go stale when the tensor is changed in place.

#include <map>
#include <mutex>

#include "compat/graph.h"
#include "core/binding.h"

namespace gallop::autograd {
namespace {

using at::Tensor;
using torch::autograd::variable_list;

struct HookList {
  std::mutex mutex;
  std::map<uint64_t, Callback> hooks;  // in the order they were added
  uint64_t added = 0;
};

// Runs the hooks of one of a node's gradients.
struct RunHooks : torch::autograd::FunctionPreHook {
  explicit RunHooks(size_t index) : index(index) {}

  variable_list operator()(const variable_list& grads) override {
    variable_list results = grads;
    Tensor& grad = results.at(index);
    if (!grad.defined()) return results;
    std::unique_lock lock(list->mutex);
    const auto hooks = list->hooks;
    lock.unlock();
    for (const auto& [id, hook] : hooks) {
      const auto next = hook.call<std::optional<Tensor>>(grad);
      if (!next) continue;
      TORCH_CHECK(next->sizes() == grad.sizes() && next->scalar_type() == grad.scalar_type() &&
                      next->device() == grad.device(),
                  "a hook returned ", next->scalar_type(), next->sizes(), " on ", next->device(),
                  " for a gradient that is ", grad.scalar_type(), grad.sizes(), " on ",
                  grad.device());
      grad = *next;
    }
    return results;
  }

  size_t index;
  std::shared_ptr<HookList> list = std::make_shared<HookList>();
};

std::shared_ptr<HookList> hooks_of(const Tensor& tensor) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  auto& hooks = compat::gradient_hooks(tensor);
  const size_t index = tensor.output_nr();
  for (const auto& hook : hooks) {
    const auto* ours = dynamic_cast<const RunHooks*>(hook.get());
    if (ours != nullptr && ours->index == index) return ours->list;
  }
  auto added = std::make_unique<RunHooks>(index);
  auto list = added->list;
  hooks.push_back(std::move(added));
  return list;
}

// It does not keep the hook alive.
struct Registration {
  std::weak_ptr<HookList> list;
  uint64_t id;
};

const Definitions kHooksFunctions{[] {
  define("autograd.grad_fn", [](const Tensor& tensor) {
    return tensor.grad_fn() ? tensor.grad_fn()->name() : std::string();
  });
  define("hooks.add", [](const Tensor& tensor, Callback hook) {
    TORCH_CHECK(tensor.requires_grad(), "a tensor that does not require a gradient takes no hook");
    const auto list = hooks_of(tensor);
    const std::lock_guard lock(list->mutex);
    ++list->added;
    list->hooks.emplace(list->added, std::move(hook));
    return std::make_shared<Registration>(Registration{list, list->added});
  });
  define("hooks.remove", [](std::shared_ptr<Registration> registration) {
    if (const auto list = registration->list.lock()) {
      const std::lock_guard lock(list->mutex);
      list->hooks.erase(registration->id);
    }
  });
}};

}  // namespace
}  // namespace gallop::autograd
