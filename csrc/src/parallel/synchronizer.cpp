// Which gradients are final, missing or unused. c10d::Reducer has its own logic for this, but that
// assumes a wrapper around forward, and a rank that runs the same graph in every pass.
#include "parallel/synchronizer.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "compat/tensors.h"

namespace gallop::parallel {
namespace {

// c10d::Reducer finishes in a callback of the autograd engine, so it needs some pass to be running.
void inside_backward(const std::function<void()>& f) {
  const c10::InferenceMode normal(false);
  const at::Tensor leaf = at::zeros({}).requires_grad_();
  leaf.register_hook([&](const at::Tensor&) { f(); });
  leaf.backward();
}

}  // namespace

// It is never removed, since Go's collector may drop the owner while a pass runs on another thread.
class Synchronizer::Hook : public torch::autograd::FunctionPostHook {
 public:
  Hook(std::weak_ptr<Synchronizer> owner, size_t index) : owner_(std::move(owner)), index_(index) {}

  Tensors operator()(const Tensors& outputs, const Tensors&) override {
    if (const auto owner = owner_.lock()) owner->on_gradient(index_);
    return outputs;
  }

 private:
  const std::weak_ptr<Synchronizer> owner_;
  const size_t index_;
};

Synchronizer::Synchronizer(Spec spec) : spec_(std::move(spec)), slots_(spec_.parameters.size()) {}

bool Synchronizer::pending(size_t index) const {
  return slots_[index].touched && !slots_[index].removed &&
         spec_.parameters[index].grad().defined();
}

bool Synchronizer::pending() const {
  return std::ranges::any_of(active_, [&](size_t i) { return pending(i); });
}

// A parameter that was frozen after it gained a gradient must still have that reduced.
bool Synchronizer::wanted(size_t index) const {
  return (spec_.parameters[index].requires_grad() && !slots_[index].removed) || pending(index);
}

bool Synchronizer::ran() const {
  return std::ranges::any_of(active_, [&](size_t i) { return slots_[i].runs > 0; });
}

bool Synchronizer::reached_by(const Graph& graph) const {
  return std::ranges::any_of(active_,
                             [&](size_t i) { return graph.contains(slots_[i].accumulator.get()); });
}

void Synchronizer::keep_only(const Tensors& kept) {
  std::unordered_set<uintptr_t> present;
  for (const at::Tensor& t : kept) present.insert(compat::identity_of(t));
  for (size_t i = 0; i < slots_.size(); ++i) {
    slots_[i].removed = !present.contains(compat::identity_of(spec_.parameters[i]));
  }
}

void Synchronizer::adopt_gradients() {
  for (size_t i = 0; i < slots_.size(); ++i) {
    slots_[i].touched = spec_.parameters[i].grad().defined();
  }
}

void Synchronizer::begin() {
  bool changed = stale_;
  bool any_wanted = false;
  for (size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    const at::Tensor& parameter = spec_.parameters[i];
    slot.runs = 0;
    if (parameter.requires_grad()) {
      TORCH_CHECK(parameter.is_leaf(), "parameter ", spec_.names[i], " of ", spec_.model,
                  " is the result of a computation; detach it, then make it require gradients");
      // A parameter gets a new accumulator when its dtype or device changes.
      compat::NodePtr accumulator = compat::grad_accumulator(parameter);
      if (accumulator != slot.accumulator) {
        accumulator->add_post_hook(std::make_unique<Hook>(weak_from_this(), i));
        slot.accumulator = std::move(accumulator);
        changed = true;
      }
    }
    const bool want = wanted(i);
    changed |= want != slot.active;
    any_wanted |= want;
  }
  // A GAN freezes one whole model for every other pass, which must not cost it its buckets.
  if (changed && any_wanted) reselect();
  in_pass_ = true;
}

void Synchronizer::reselect() {
  stale_ = true;
  active_.clear();
  size_ = 0;
  for (size_t i = 0; i < slots_.size(); ++i) {
    slots_[i].expected = 1;
    slots_[i].active = wanted(i);
    if (!slots_[i].active) continue;
    active_.push_back(i);
    size_ += std::max<int64_t>(spec_.parameters[i].numel(), 1);
  }
  unused_.clear();
  learnt_ = false;
  searched_ = false;
  select(active_);
  stale_ = false;
}

void Synchronizer::overlap(const Graph& graph) {
  // A static graph is reduced after the pass, until it is known how often each accumulator runs.
  if (spec_.search == GALLOP_SEARCH_FIRST_PASS && !(learnt_ && searched_)) return;
  start();
  if (spec_.search == GALLOP_SEARCH_NEVER) return;
  for (const size_t i : active_) {
    if (learnt_ ? slots_[i].expected == 0 : !graph.contains(slots_[i].accumulator.get())) {
      absent_.push_back(i);
    }
  }
}

void Synchronizer::start() {
  for (const size_t i : active_) slots_[i].marked = false;
  used_.assign(active_.size(), 0);
  absent_.clear();
  open();
  open_ = true;
}

void Synchronizer::on_gradient(size_t index) {
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_[index];
  slot.touched = true;
  if (!in_pass_ || !slot.active) return;
  ++slot.runs;
  TORCH_CHECK(!learnt_ || slot.runs <= slot.expected, "StaticGraph is set, but ", list({index}),
              " is used in a way that it was not in the first pass; set FindUnused instead");
  if (!open_) return;
  // Not in overlap(), because ready() needs a running pass.
  for (const size_t i : std::exchange(absent_, {})) mark(i);
  TORCH_CHECK(!slot.marked, list({index}),
              " got a gradient after it was reduced, from a backward pass nested in this one; set "
              "StaticGraph, or use activation checkpointing that does not nest passes");
  if (slot.runs == slot.expected) mark(index);
}

void Synchronizer::mark(size_t index) {
  slots_[index].marked = true;
  if (spec_.search == GALLOP_SEARCH_EACH_PASS) {
    used_[std::ranges::lower_bound(active_, index) - active_.begin()] =
        spec_.parameters[index].grad().defined();
  }
  ready(index);
}

void Synchronizer::accumulate() {
  in_pass_ = false;
  if (spec_.search != GALLOP_SEARCH_FIRST_PASS || learnt_ || !ran()) return;
  for (const size_t i : active_) slots_[i].expected = slots_[i].runs;
  learnt_ = true;
}

void Synchronizer::synchronize(bool has_loss) {
  accumulate();
  check_complete(has_loss);
  if (!open_) start();
  if (spec_.search == GALLOP_SEARCH_FIRST_PASS && !searched_) {
    for (size_t n = 0; n < active_.size(); ++n) used_[n] = slots_[active_[n]].touched;
    find_unused();
  }
  // The rest go last to first, so that each bucket fills, and leaves, before the next is begun.
  if (!std::ranges::all_of(active_, [&](size_t i) { return slots_[i].marked; })) {
    inside_backward([&] {
      for (auto i = active_.rbegin(); i != active_.rend(); ++i) {
        if (!slots_[*i].marked) mark(*i);
      }
    });
  }
  if (spec_.search == GALLOP_SEARCH_EACH_PASS) find_unused();
  open_ = false;
  close(unused_);
  for (Slot& slot : slots_) slot.touched = false;
}

// Without a search, a missing gradient would be averaged as zeros in silence.
void Synchronizer::check_complete(bool has_loss) const {
  if (spec_.search == GALLOP_SEARCH_EACH_PASS) return;
  Indices missed;
  for (const size_t i : active_) {
    if (slots_[i].expected > 0 && slots_[i].runs == 0 && !pending(i)) missed.push_back(i);
  }
  if (!missed.empty() && (ran() || pending())) {
    TORCH_CHECK(spec_.search == GALLOP_SEARCH_NEVER, "StaticGraph is set, but ", list(missed),
                " got no gradient, unlike in the first pass; set FindUnused instead");
    TORCH_CHECK(false, list(missed),
                " got no gradient; freeze what the loss does not use, or set FindUnused");
  }
  TORCH_CHECK(!has_loss || ran() || pending(), "the loss does not depend on ", spec_.model,
              ", and no other model is prepared; prepare the one that is being trained");
  if (spec_.search == GALLOP_SEARCH_NEVER) return;
  Indices surprising;
  std::ranges::copy_if(unused_, std::back_inserter(surprising),
                       [&](size_t i) { return pending(i); });
  TORCH_CHECK(surprising.empty(), "StaticGraph is set, but ", list(surprising),
              " got a gradient, unlike in the first pass; set FindUnused instead");
}

// A parameter that no rank used must end with no gradient rather than zeros, or weight decay and
// momentum would move it.
void Synchronizer::find_unused() {
  const at::Tensor users = at::tensor(used_, at::kInt);
  communicator().run(
      communicator().request("finding unused parameters", GALLOP_ALL_REDUCE, {users}));
  unused_.clear();
  for (size_t n = 0; n < active_.size(); ++n) {
    if (users.const_data_ptr<int32_t>()[n] == 0) unused_.push_back(active_[n]);
  }
  searched_ = true;
}

void Synchronizer::abandon() {
  const std::lock_guard lock(mutex_);
  stale_ |= open_;  // A reduction that was left half done cannot be used again.
  in_pass_ = false;
  open_ = false;
}

std::string Synchronizer::list(const Indices& indices) const {
  constexpr size_t kMost = 20;
  std::string text;
  for (size_t n = 0; n < std::min(indices.size(), kMost); ++n) {
    text += (n > 0 ? ", " : "") + spec_.names[indices[n]];
  }
  if (indices.size() > kMost) text += c10::str(" and ", indices.size() - kMost, " more");
  return text + " of " + spec_.model;
}

}  // namespace gallop::parallel
