// Averages gradients across ranks, as a backward pass produces them.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
#include <string>
#include <unordered_set>
#include <vector>

#include "autograd/backward.h"
#include "compat/graph.h"
#include "dist/communicator.h"
#include "gallop.h"

namespace gallop::parallel {

using dist::GroupRef;
using dist::Tensors;
using Indices = std::vector<size_t>;
using autograd::Graph;

// Some parameters of one model, and how to reduce their gradients.
struct Spec {
  std::shared_ptr<dist::Communicator> group;
  std::string model;  // For errors.
  std::vector<std::string> names;
  Tensors parameters;
  size_t bucket_bytes;
  gallop_search search;
  std::optional<at::ScalarType> compression;
};

// Follows the gradients of some parameters through backward passes, and tells a subclass when each
// is final, so that it can travel while the pass goes on.
//
// A reduction needs every rank, yet ranks may run different graphs, or none. So the subclass sees
// every active parameter exactly once a synchronised pass, whether or not this rank has a gradient
// for it, and all ranks make the same calls. Those that the pass will not reach are announced at
// its start if they are known, lest they hold up their buckets, and otherwise at its end.
//
// A pass is begin(), perhaps overlap(), autograd's own work, and then accumulate(), synchronize()
// or abandon(). Gradients are seen through a hook on each parameter's accumulator node.
class Synchronizer : public std::enable_shared_from_this<Synchronizer> {
 public:
  explicit Synchronizer(Spec spec);
  virtual ~Synchronizer() = default;

  const Spec& spec() const { return spec_; }
  // The number of elements to reduce. It is zero only if nothing has ever been trainable.
  int64_t size() const { return size_; }
  // Whether there are gradients that no other rank has seen.
  bool pending() const;
  bool pending(size_t index) const;
  bool reached_by(const Graph& graph) const;

  // Treats its other parameters as frozen, since they have left the model.
  void keep_only(const Tensors& kept);
  // Counts the gradients that exist as pending, for one that is made while they accumulate.
  void adopt_gradients();

  // Starts a pass, and takes note of parameters that were frozen or thawed since the last.
  void begin();
  // Reduces during the pass. With FindUnused, `graph` must hold the nodes that will run.
  void overlap(const Graph& graph);
  // Ends a pass that only accumulates.
  void accumulate();
  // Ends a synchronised pass, reducing whatever has not been. Without `has_loss`, this rank need
  // have no gradients.
  void synchronize(bool has_loss);
  // Ends a pass that failed.
  void abandon();

 protected:
  // Says which parameters to reduce from now on.
  virtual void select(const Indices& active) = 0;
  // A reduction is open(), then ready() for each active parameter, from inside a backward pass, and
  // then close() with the parameters for which no rank had a gradient.
  virtual void open() = 0;
  virtual void ready(size_t index) = 0;
  virtual void close(const Indices& unused) = 0;

  dist::Communicator& communicator() const { return *spec_.group; }

 private:
  class Hook;

  struct Slot {
    compat::NodePtr accumulator;  // Held, or autograd would drop it and its hook between passes.
    bool removed = false;         // It has left the model.
    bool active = false;          // It takes part in reductions.
    bool touched = false;         // Its accumulator has run since the last reduction,
    int runs = 0;                 // and this often in this pass.
    int expected = 1;             // How often it should. Only StaticGraph learns another count.
    bool marked = false;          // ready() has been called.
  };

  bool wanted(size_t index) const;
  bool ran() const;
  void reselect();
  void on_gradient(size_t index);
  void start();
  void mark(size_t index);
  void check_complete(bool has_loss) const;
  void find_unused();
  std::string list(const Indices& indices) const;

  const Spec spec_;
  std::vector<Slot> slots_;
  Indices active_;
  int64_t size_ = 0;
  bool stale_ = true;  // select() is due.

  std::mutex mutex_;  // Each device has its own autograd thread.
  bool in_pass_ = false;
  bool open_ = false;
  Indices absent_;             // To mark as soon as the pass runs.
  std::vector<int32_t> used_;  // By position in active_: this rank has a gradient.
  Indices unused_;
  bool learnt_ = false;    // With StaticGraph: `expected` is known,
  bool searched_ = false;  // and so is unused_.
};

}  // namespace gallop::parallel
