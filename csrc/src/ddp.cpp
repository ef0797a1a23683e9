// One backward pass over any number of models, and the copying of rank 0's tensors.
#include "ddp.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>

namespace gallop::ddp {
namespace {

using Models = std::vector<Synchronizer*>;

Graph graphOf(const at::Tensor& loss) {
  Graph graph;
  std::vector<const torch::autograd::Node*> queue;
  const auto visit = [&](const torch::autograd::Edge& edge) {
    const auto* node = edge.function.get();
    if (node != nullptr && graph.insert(node).second) queue.push_back(node);
  };
  visit(torch::autograd::impl::gradient_edge(loss));
  while (!queue.empty()) {
    const auto* node = queue.back();
    queue.pop_back();
    std::ranges::for_each(node->next_edges(), visit);
  }
  return graph;
}

// Agrees on the models to reduce. The headers of the reductions could not do it: a rank without a
// loss has to be told which ones to join.
Models elect(const Models& models, const Graph& graph, bool has_loss) {
  // The highest rank, plus one, that has gradients for each model, and that has a loss but none.
  const at::Tensor votes = at::empty({static_cast<int64_t>(models.size()), 2}, at::kInt);
  auto vote = votes.accessor<int32_t, 2>();
  dist::Communicator& group = *models[0]->spec().group->communicator;
  for (size_t m = 0; m < models.size(); ++m) {
    const bool has_gradients = models[m]->pending() || models[m]->reachedBy(graph);
    vote[m][0] = has_gradients ? group.rank() + 1 : 0;
    vote[m][1] = !has_gradients && has_loss ? group.rank() + 1 : 0;
  }
  group.run(group.request(dist::Kind::kAllReduce, {votes}, dist::Op::kMax));

  const bool tolerant = models[0]->spec().search == Search::kEachPass;
  Models elected;
  for (size_t m = 0; m < models.size(); ++m) {
    if (vote[m][0] == 0) continue;
    TORCH_CHECK(vote[m][1] == 0 || tolerant, "rank ", vote[m][0] - 1, " has gradients for ",
                models[m]->spec().model, " but rank ", vote[m][1] - 1,
                " has none; all ranks must train the same models in one pass, unless FindUnused "
                "is set");
    elected.push_back(models[m]);
  }
  TORCH_CHECK(!elected.empty() || !has_loss || tolerant,
              "the loss depends on no prepared model; prepare the one that is being trained");
  return elected;
}

Models synchronizedPass(const Models& models, const std::optional<at::Tensor>& loss, bool overlap) {
  const bool several = models.size() > 1;
  const bool walk = loss && (several || models[0]->spec().search == Search::kEachPass);
  const Graph graph = walk ? graphOf(*loss) : Graph();
  Models elected = several ? elect(models, graph, loss.has_value()) : models;

  // Ranks may reach models in different orders, so only one is reduced during the pass.
  std::ranges::stable_sort(elected, std::greater(), &Synchronizer::size);
  if (loss && overlap && !elected.empty()) elected[0]->overlap(graph);
  if (loss) torch::autograd::backward({*loss});
  for (Synchronizer* model : elected) model->synchronize(loss && !several);
  for (const Synchronizer* model : models) {
    TORCH_CHECK(!several || !model->pending(), model->spec().model,
                " got gradients only from a backward pass nested in this one, too late to reduce "
                "them; use activation checkpointing that does not nest passes");
  }
  return elected;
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
      reduced = synchronizedPass(trainable, loss, overlap);
    } else if (loss) {
      torch::autograd::backward({*loss});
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

// Sends tensors of one device as one row of bytes.
void broadcastTogether(dist::Communicator& group, c10::ArrayRef<at::Tensor> tensors, size_t bytes) {
  const auto send = [&](const at::Tensor& t) {
    group.run(group.updateRequest(dist::Kind::kBroadcast, {t}));
  };
  if (tensors.size() == 1) return send(tensors[0]);
  const at::Tensor row =
      at::empty({static_cast<int64_t>(bytes)}, at::device(tensors[0].device()).dtype(at::kByte));
  if (group.rank() != 0) send(row);
  int64_t offset = 0;
  for (const at::Tensor& t : tensors) {
    const dist::Staged staged(t, t.device());
    const at::Tensor own = dist::asBytes(staged.dense());
    const at::Tensor stretch = row.narrow(0, offset, own.numel());
    offset += own.numel();
    if (group.rank() == 0) {
      stretch.copy_(own);
    } else {
      own.copy_(stretch);
      staged.writeBack();
    }
  }
  if (group.rank() == 0) send(row);
}

void broadcast(dist::Communicator& group, const Tensors& tensors) {
  constexpr size_t kMostBytes = 16 << 20;
  Tensors batch;
  size_t bytes = 0;
  for (const at::Tensor& t : tensors) {
    if (!batch.empty() && (t.device() != batch[0].device() || bytes + t.nbytes() > kMostBytes)) {
      broadcastTogether(group, std::exchange(batch, {}), std::exchange(bytes, 0));
    }
    // This keeps the version, or a graph that saved a buffer could not be differentiated later.
    batch.push_back(t.variable_data());
    bytes += t.nbytes();
  }
  if (!batch.empty()) broadcastTogether(group, batch, bytes);
}

const Definitions kDdpFunctions{[] {
  define("ddp.backward", [](const std::vector<std::shared_ptr<Synchronizer>>& models,
                            const std::optional<at::Tensor>& loss, bool sync,
                            bool overlap) { return backward(models, loss, sync, overlap); });
  define("ddp.end_backward",
         [](const std::shared_ptr<dist::Group>& group) { group->communicator->endBackward(); });
  define("ddp.broadcast", [](const std::shared_ptr<dist::Group>& group, const Tensors& tensors) {
    broadcast(*group->communicator, tensors);
  });
}};

}  // namespace
}  // namespace gallop::ddp
