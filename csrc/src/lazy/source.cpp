// The one kernel that every operator on a marked tensor goes through.
#include "lazy/source.h"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>
#include <span>
#include <unordered_set>

#include "compat/storage.h"
#include "core/binding.h"
#include "lazy/deferred.h"

namespace gallop::lazy {
namespace {

using at::Tensor;
using Arguments = std::span<c10::IValue>;

// Set while autocast converts an operator's arguments. Those copies are only ever read.
thread_local bool autocasting = false;

template <class Visit>
void each_marked(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && compat::has_lazy_key(value.toTensor())) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) each_marked(item, visit);
}

bool writes(const c10::Argument& parameter) {
  return parameter.alias_info() != nullptr && parameter.alias_info()->isWrite();
}

// Under FSDP a read is a collective, which asking for a tensor's properties must not be.
bool reads_only_properties(const c10::FunctionSchema& schema) {
  static const std::unordered_set<std::string> names{"aten::is_leaf",
                                                     "aten::requires_grad_",
                                                     "aten::retain_grad",
                                                     "aten::retains_grad",
                                                     "aten::output_nr",
                                                     "aten::_version",
                                                     "aten::set_data",
                                                     "aten::data",
                                                     "aten::is_same_size",
                                                     "aten::is_complex",
                                                     "aten::is_conj",
                                                     "aten::is_neg",
                                                     "aten::is_signed",
                                                     "aten::is_inference",
                                                     "aten::is_pinned",
                                                     "aten::is_floating_point",
                                                     "aten::result_type",
                                                     "aten::size",
                                                     "aten::stride",
                                                     "aten::empty_like",
                                                     "aten::zeros_like",
                                                     "aten::ones_like",
                                                     "aten::full_like",
                                                     "aten::rand_like",
                                                     "aten::randn_like",
                                                     "aten::new_empty",
                                                     "aten::new_zeros",
                                                     "aten::new_ones",
                                                     "aten::new_full",
                                                     "aten::new_empty_strided",
                                                     "aten::_has_compatible_shallow_copy_type"};
  return names.contains(schema.name());
}

// Such an operator reads no element itself. If it copies after all, as reshape may, it does so with
// another operator, which comes back here.
bool makes_view(const c10::FunctionSchema& schema) {
  return !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr &&
         !writes(schema.returns()[0]);
}

// Returns whether it replaced anything.
bool substitute(c10::IValue& value, bool written) {
  if (value.isList()) {
    bool any_marked = false;
    each_marked(value, [&](const Tensor&) { any_marked = true; });
    if (!any_marked) return false;
    auto list = value.toList().copy();
    bool replaced = false;
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      replaced |= substitute(item, written);
      list.set(i, std::move(item));
    }
    if (replaced) value = std::move(list);
    return replaced;
  }
  const auto source = value.isTensor() ? source_of(value.toTensor()) : nullptr;
  const Tensor other = source ? source->substitute() : Tensor();
  if (!other.defined()) return false;
  TORCH_CHECK(!written,
              "a parametrised tensor is computed at each use, so it cannot be written to: write to "
              "its originals, or do so before it is parametrised");
  value = other;
  return true;
}

// Returns the result of an operator that a Source has dealt with, or else an undefined tensor.
Tensor delegate(const c10::OperatorHandle& op, Arguments arguments) {
  const auto source =
      !arguments.empty() && arguments[0].isTensor() ? source_of(arguments[0].toTensor()) : nullptr;
  if (!source) return {};
  const Tensor& self = arguments[0].toTensor();
  const c10::FunctionSchema& schema = op.schema();
  if (autocasting && schema.name() == "aten::_to_copy" && arguments[1].isInt()) {
    return source->cast(self, arguments[1].toScalarType());
  }
  const bool in_place = writes(schema.arguments()[0]) && schema.returns().size() == 1;
  const auto has_tensors = [](const c10::IValue& v) { return v.isTensor() || v.isList(); };
  if (!in_place || std::ranges::any_of(arguments.subspan(1), has_tensors)) return {};
  return source->record(op, c10::ArrayRef(arguments.data(), arguments.size())) ? self : Tensor();
}

void run_with_elements(const c10::OperatorHandle& op, c10::DispatchKeySet below,
                       Arguments arguments, torch::jit::Stack* stack) {
  const compat::ExcludeLazyKey inner_operators_are_ordinary;
  std::vector<std::pair<std::shared_ptr<Source>, bool>> held;
  const auto release = c10::make_scope_exit([&] {
    for (const auto& [source, written] : held) source->release(written);
  });
  for (size_t i = 0; i < arguments.size(); ++i) {
    each_marked(arguments[i], [&](const Tensor& t) {
      const auto source = source_of(t);
      if (!source) return;
      source->acquire(t.storage());
      held.emplace_back(source, writes(op.schema().arguments()[i]));
    });
  }
  op.redispatchBoxed(below, stack);
}

void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, compat::kLazyKey);
  const Arguments arguments = Arguments(*stack).last(schema.arguments().size());
  if (reads_only_properties(schema)) return op.redispatchBoxed(below, stack);
  if (compat::is_lazy_key_included() && is_factory(schema)) {
    op.redispatchBoxed(below, stack);
    if (schema.name() == "aten::empty") defer(stack->back().toTensor());
    return;
  }

  bool replaced = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    replaced |= substitute(arguments[i], writes(schema.arguments()[i]));
  }
  if (replaced) return op.callBoxed(stack);
  if (makes_view(schema)) return op.redispatchBoxed(below, stack);
  if (keys.has_any(c10::autocast_dispatch_keyset)) {  // It calls the operator again.
    const auto restore =
        c10::make_scope_exit([before = std::exchange(autocasting, true)] { autocasting = before; });
    return op.redispatchBoxed(below, stack);
  }
  if (Tensor result = delegate(op, arguments); result.defined()) {
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(std::move(result));
    return;
  }
  run_with_elements(op, below, arguments, stack);
}

const Definitions kSourceFunctions{[] {
  auto* library =
      new torch::Library(torch::Library::IMPL, "_", compat::kLazyKey, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<fallback>());
  define("lazy.resolve", [](const std::vector<Tensor>& tensors) {
    std::vector<std::optional<Tensor>> values;
    for (const Tensor& t : tensors) {
      const Tensor value = resolve(t);
      values.push_back(value.is_same(t) ? std::nullopt : std::optional(value));
    }
    return values;
  });
}};

}  // namespace

void Source::attach(const c10::Storage& storage, void* memory) {
  const std::lock_guard lock(deferral_mutex());
  compat::lend(storage, shared_from_this(), memory, absence());
}

std::shared_ptr<Source> source_of(const Tensor& t) {
  if (!compat::has_lazy_key(t) || !t.has_storage()) return nullptr;
  const std::lock_guard lock(deferral_mutex());
  return std::static_pointer_cast<Source>(compat::owner_of(t.storage()));
}

Tensor view_of(const c10::Storage& storage, at::ScalarType dtype, at::IntArrayRef sizes,
               at::IntArrayRef strides, int64_t offset) {
  Tensor view = compat::tensor_on(storage, dtype, sizes, strides, offset);
  compat::set_lazy_key(view, true);
  return view;
}

Tensor resolve(const Tensor& t) {
  const auto source = source_of(t);
  const Tensor value = source ? source->substitute() : Tensor();
  return value.defined() ? value : t;
}

}  // namespace gallop::lazy
