// Lets ranks run different numbers of passes.
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "fsdp/engine.h"

namespace gallop::fsdp {
namespace {

constexpr int64_t kAbstain = std::numeric_limits<int64_t>::min();

// Returns the highest of all ranks' numbers, for each.
std::vector<int64_t> highest(dist::Communicator& group, const std::vector<int64_t>& mine) {
  const at::Tensor all = at::tensor(mine, at::kLong);
  group.run(group.request("acc.Join", GALLOP_ALL_REDUCE, {all}, GALLOP_MAX));
  return {all.const_data_ptr<int64_t>(), all.const_data_ptr<int64_t>() + mine.size()};
}

}  // namespace

int64_t Engine::Action::code() const {
  return static_cast<int64_t>(flat) << 16 | static_cast<int64_t>(dtype) << 8 | kind << 1 | sync;
}

Engine::Action Engine::Action::of(int64_t code) {
  return {static_cast<Kind>(code >> 1 & 3), static_cast<size_t>(code >> 16),
          static_cast<at::ScalarType>(code >> 8 & 255), (code & 1) != 0};
}

std::string Engine::describe(const Action& action) const {
  const std::string pass = action.sync ? "a backward pass" : "a backward pass under NoSync";
  if (action.kind == Action::kEndPass) return "has finished " + pass;
  const std::string& name = flats_[action.flat].name;
  return action.kind == Action::kGather ? "needs the weights of " + name
                                        : "has the gradients of " + name + " from " + pass;
}

// A follower keeps nothing that it gathers, so all start, and end, with nothing.
void Engine::join() {
  TORCH_CHECK(!joined_, "acc.Join cannot be nested");
  invalidate();
  joined_ = true;
}

void Engine::leave() {
  follow(std::nullopt);
  joined_ = false;
  followed_ = false;
  forget_history();
}

// What a rank has learnt while others followed would make it fetch and keep differently from them.
void Engine::forget_history() {
  invalidate();
  after_.clear();
  for (Unit& unit : units_) unit.returns = 0;
}

// Each rank brings the code of what it is about to do, its negative, and what it is waiting for.
Engine::Vote Engine::vote(const std::optional<Action>& mine, Waiting waiting) {
  const auto all = highest(
      *settings_.data, {mine ? mine->code() : kAbstain, mine ? -mine->code() : kAbstain, waiting});
  const auto most_urgent = static_cast<Waiting>(all[2]);
  if (all[0] == kAbstain) return {std::nullopt, most_urgent};
  TORCH_CHECK(all[0] == -all[1], "the ranks have run different parts of the model: one ",
              describe(Action::of(-all[1])), ", but another ", describe(Action::of(all[0])));
  return {Action::of(all[0]), most_urgent};
}

// A rank that has followed a pass goes on to the next one, and must then be like those that led.
void Engine::announce(const Action& action) {
  if (joined_) followed_ |= vote(action, kLeading).waiting != kLeading;
}

void Engine::follow(std::optional<bool> sync) {
  const Waiting waiting = !sync ? kLeaving : *sync ? kForSyncedPass : kForAnyPass;
  for (;;) {
    auto [action, most_urgent] = vote(std::nullopt, waiting);
    followed_ = true;
    if (!action && most_urgent == kLeaving) return;
    // If no rank has a loss, there may still be earlier passes to average.
    if (!action) action = Action{Action::kEndPass, 0, at::kFloat, most_urgent == kForSyncedPass};
    if (action->kind == Action::kGather) {
      Flat& flat = flats_[action->flat];
      gather_into(at::empty({flat.length}, at::dtype(action->dtype).device(settings_.device)), flat)
          ->wait();
      continue;
    }
    sync_ = action->sync;
    if (action->kind == Action::kReduce) {
      reduce(action->flat);
      continue;
    }
    end_pass();
    if (waiting == kForAnyPass || (waiting == kForSyncedPass && sync_)) return;
  }
}

}  // namespace gallop::fsdp
