// One backward pass over any number of models.
#include "autograd/backward.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "compat/tensors.h"
#include "core/binding.h"
#include "parallel/synchronizer.h"

namespace gallop::parallel {
namespace {

using Models = std::vector<Synchronizer*>;

// Agrees on the models to reduce. The headers of the reductions could not do it: a rank without a
// loss has to be told which ones to join.
Models agree_on_models(const Models& models, const Graph& graph, bool has_loss) {
  // The highest rank, plus one, that has gradients for each model, and that has a loss but none.
  const at::Tensor votes = at::empty({static_cast<int64_t>(models.size()), 2}, at::kInt);
  auto vote = votes.accessor<int32_t, 2>();
  dist::Communicator& group = *models[0]->spec().group;
  for (size_t m = 0; m < models.size(); ++m) {
    const bool has_gradients = models[m]->pending() || models[m]->reached_by(graph);
    vote[m][0] = has_gradients ? group.rank() + 1 : 0;
    vote[m][1] = !has_gradients && has_loss ? group.rank() + 1 : 0;
  }
  group.run(group.request("choosing the models to reduce", GALLOP_ALL_REDUCE, {votes}, GALLOP_MAX));

  const bool tolerant = models[0]->spec().search == GALLOP_SEARCH_EACH_PASS;
  Models agreed;
  for (size_t m = 0; m < models.size(); ++m) {
    if (vote[m][0] == 0) continue;
    TORCH_CHECK(vote[m][1] == 0 || tolerant, "rank ", vote[m][0] - 1, " has gradients for ",
                models[m]->spec().model, " but rank ", vote[m][1] - 1,
                " has none; all ranks must train the same models in one pass, unless FindUnused "
                "is set");
    agreed.push_back(models[m]);
  }
  TORCH_CHECK(!agreed.empty() || !has_loss || tolerant,
              "the loss depends on no prepared model; prepare the one that is being trained");
  return agreed;
}

Models synchronized_pass(const Models& models, const std::optional<at::Tensor>& loss,
                         bool overlap) {
  const bool several = models.size() > 1;
  const bool walk = loss && (several || models[0]->spec().search == GALLOP_SEARCH_EACH_PASS);
  const Graph graph = walk ? autograd::graph_of(*loss) : Graph();
  Models agreed = several ? agree_on_models(models, graph, loss.has_value()) : models;

  // Ranks may reach models in different orders, so only one is reduced during the pass.
  std::ranges::stable_sort(agreed, std::greater(), &Synchronizer::size);
  if (loss && overlap && !agreed.empty()) agreed[0]->overlap(graph);
  if (loss) autograd::backward(*loss);
  for (Synchronizer* model : agreed) model->synchronize(loss && !several);
  for (const Synchronizer* model : models) {
    TORCH_CHECK(!several || !model->pending(), model->spec().model,
                " got gradients only from a backward pass nested in this one, too late to reduce "
                "them; use activation checkpointing that does not nest passes");
  }
  return agreed;
}

// Returns the positions of the models that were reduced.
Indices backward(const std::vector<std::shared_ptr<Synchronizer>>& all,
                 const std::optional<at::Tensor>& loss, bool sync, bool overlap) {
  Models reduced;
  try {
    Models trainable;
    for (const auto& model : all) {
      model->begin();
      if (model->size() > 0) trainable.push_back(model.get());
    }
    if (sync && !trainable.empty()) {
      reduced = synchronized_pass(trainable, loss, overlap);
    } else if (loss) {
      autograd::backward(*loss);
    }
  } catch (...) {
    for (const auto& model : all) model->abandon();
    throw;
  }
  Indices positions;
  for (size_t m = 0; m < all.size(); ++m) {
    all[m]->accumulate();
    if (std::ranges::count(reduced, all[m].get()) > 0) positions.push_back(m);
  }
  return positions;
}

// Returns the addresses of the parameters whose gradients no other rank has seen.
std::vector<uintptr_t> unaveraged(const std::vector<std::shared_ptr<Synchronizer>>& all) {
  std::vector<uintptr_t> addresses;
  for (const auto& model : all) {
    const Tensors& parameters = model->spec().parameters;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (!model->pending(i)) continue;
      addresses.push_back(compat::identity_of(parameters[i]));
    }
  }
  return addresses;
}

const Definitions kBackwardFunctions{[] {
  define("ddp.unaveraged", unaveraged);
  define("ddp.keep_only", [](const std::shared_ptr<Synchronizer>& model, const Tensors& kept) {
    model->keep_only(kept);
  });
  define("ddp.adopt_gradients",
         [](const std::shared_ptr<Synchronizer>& model) { model->adopt_gradients(); });
  define("ddp.backward", backward);
  define("ddp.end_backward", [](GroupRef group) { group->end_backward(); });
}};

}  // namespace
}  // namespace gallop::parallel
