// How gradients get from the parameters to the shards.
#include "autograd/backward.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>

#include "compat/storage.h"
#include "fsdp/engine.h"

namespace gallop::fsdp {
namespace {

class GradientHook : public torch::autograd::FunctionPostHook {
 public:
  GradientHook(std::weak_ptr<Engine> engine, size_t flat, size_t member)
      : engine_(std::move(engine)), flat_(flat), member_(member) {}

  Tensors operator()(const Tensors& outputs, const Tensors&) override {
    if (const auto engine = engine_.lock()) engine->on_gradient(flat_, member_);
    return outputs;
  }

 private:
  const std::weak_ptr<Engine> engine_;
  const size_t flat_, member_;
};

}  // namespace

void Engine::watch_gradients() {
  for (size_t f = 0; f < flats_.size(); ++f) {
    for (size_t i = 0; i < flats_[f].members.size(); ++i) {
      Flat::Member& m = flats_[f].members[i];
      if (!m.parameter.requires_grad() || m.accumulator) continue;
      m.accumulator = compat::grad_accumulator(m.parameter);
      m.accumulator->add_post_hook(std::make_unique<GradientHook>(weak_from_this(), f, i));
    }
  }
}

void Engine::backward(const std::optional<at::Tensor>& loss, bool sync) {
  TORCH_CHECK(!holding_, "a model cannot be trained inside acc.WithWholeModel");
  TORCH_CHECK(loss || joined_,
              "a rank that has no loss must still serve its shards to the others: on every rank, "
              "put the update inside acc.Join, or use TrainStep");
  try {
    if (!loss) return follow(sync);
    sync_ = sync;
    begin_pass(*loss);
    autograd::backward(*loss);
    for (size_t f = flats_.size(); f-- > 0;) {
      if (!flats_[f].reached) continue;
      announce({Action::kReduce, f, at::kFloat, sync_});
      reduce(f);
    }
    announce({Action::kEndPass, 0, at::kFloat, sync_});
    end_pass();
  } catch (...) {
    abandon_pass();
    throw;
  }
}

void Engine::begin_pass(const at::Tensor& loss) {
  watch_gradients();
  const autograd::Graph graph = autograd::graph_of(loss);
  bool any_reached = false;
  for (Flat& flat : flats_) {
    flat.waiting = 0;
    for (const Flat::Member& m : flat.members) {
      if (!graph.contains(m.accumulator.get())) continue;
      TORCH_CHECK(lazy::source_of(m.parameter) == flat.copies[0].state, "parameter ", m.name,
                  " was moved or converted after it was sharded; do that before Prepare");
      ++flat.waiting;
    }
    flat.reached = flat.waiting > 0;
    any_reached |= flat.reached;
  }
  TORCH_CHECK(any_reached || flats_.empty(),
              "the loss depends on no prepared model; prepare the one that is being trained");
  in_pass_ = true;
}

void Engine::on_gradient(size_t index, size_t member) {
  Flat& flat = flats_[index];
  Flat::Member& m = flat.members[member];
  if (!in_pass_) m.parameter.mutable_grad().reset();
  TORCH_CHECK(in_pass_, "the gradient of ", m.name,
              " would never reach its shards: call acc.Backward(ctx, loss) in place of "
              "loss.Backward()");
  const c10::NoGradGuard no_grad;
  flat.take_gradient(m, reciprocal_, settings_.device);
  flat.reached = true;  // A pass that is nested in this one may come to it at any time.
  // Ranks may finish with a unit that stays at different points, so that one waits for the end.
  if (--flat.waiting != 0 || units_[flat.unit].stays) return;
  if (settings_.keep_weights) drop_where([&](size_t unit) { return unit == flat.unit; });
  announce({Action::kReduce, index, at::kFloat, sync_});
  reduce(index);
}

// One Flat travels at a time, which is what keeps whole gradients from piling up.
void Engine::reduce(size_t index) {
  finish_reduction();
  const c10::NoGradGuard no_grad;
  Flat& flat = flats_[index];
  flat.reached = false;
  const at::Tensor whole = flat.release_gradients(settings_.device);
  const at::Tensor part = at::empty({flat.chunk.numel()}, whole.options());
  dist::Communicator& group = *settings_.shard;
  const dist::WorkPtr work = group.start(
      group.update_request("the gradients of " + flat.name, GALLOP_REDUCE_SCATTER, {part, whole}),
      /*eager=*/true);
  reducing_ = Reduction{index, work, part};
  if (!settings_.prefetch) finish_reduction();
}

// Replicas average the sum of all passes so far. What earlier ones have averaged is the same on
// each, and so stays as it is.
void Engine::finish_reduction() {
  if (!reducing_) return;
  const c10::NoGradGuard no_grad;
  const Reduction done = *std::exchange(reducing_, std::nullopt);
  done.work->wait();
  Flat& flat = flats_[done.flat];
  const at::Tensor part = done.part.to(settings_.home);
  flat.absorb(part);
  dist::Communicator& group = *settings_.replicate;
  flat.unsynced = group.size() > 1 && !sync_;
  if (group.size() == 1 || !sync_) return;
  finish_averaging();
  part.mul_(1.0 / group.size());
  averaging_ = group.start(
      group.update_request("the gradients of " + flat.name, GALLOP_ALL_REDUCE, {part}), true);
}

void Engine::finish_averaging() {
  if (averaging_) std::exchange(averaging_, {})->wait();
}

// All that it does follows from what the ranks have done together, so it needs no vote.
void Engine::end_pass() {
  finish_reduction();
  for (size_t f = 0; f < flats_.size(); ++f) {
    if (sync_ && flats_[f].unsynced) reduce(f);
  }
  finish_reduction();
  finish_averaging();
  in_pass_ = false;
  drop_where([](size_t) { return true; });
  forget_position();
  if (std::exchange(followed_, false)) forget_history();
  for (const auto& group : {settings_.shard, settings_.replicate}) {
    if (group != settings_.data && group->size() > 1) group->end_backward();
  }
  drop_unused_gradients();
}

// A parameter that no rank used must end with no gradient rather than zeros, or weight decay and
// momentum would move it. This exchange also compares the ranks' journals.
void Engine::drop_unused_gradients() {
  std::vector<int32_t> mine;
  for (Flat& flat : flats_) {
    for (Flat::Member& m : flat.members) mine.push_back(std::exchange(m.used, false));
  }
  const at::Tensor users = at::tensor(mine, at::kInt);
  dist::Communicator& group = *settings_.data;
  group.run(group.request("the end of a backward pass", GALLOP_ALL_REDUCE, {users}, GALLOP_MAX));
  const int32_t* used = users.const_data_ptr<int32_t>();
  for (Flat& flat : flats_) {
    const bool reduced = std::exchange(flat.reduced, false);
    for (Flat::Member& m : flat.members) {
      const bool unused = *used++ == 0;
      if (reduced && unused && m.shard.defined() && !m.had_gradient) m.shard.mutable_grad().reset();
    }
  }
}

void Engine::abandon_pass() {
  in_pass_ = false;
  reducing_.reset();
  averaging_.reset();
  for (Flat& flat : flats_) {
    flat.gradients.reset();
    flat.reached = false;
    flat.reduced = false;
    for (Flat::Member& m : flat.members) m.arrived = false;
  }
}

}  // namespace gallop::fsdp
