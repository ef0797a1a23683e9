// Fully sharded data parallelism: a rank holds whole weights only around their use.
//
// Units. A model is cut into units, such as its blocks, each of one or a few Flats. When an
// operator reads a weight of another unit than the last, that one's weights are dropped and this
// one's are gathered. So nothing wraps a module, and a weight may be used anywhere, any number of
// times.
//
// Order. A gather is a collective, so all ranks must read the same units in the same order. Every
// choice below, of what to drop and to fetch early, follows from that order alone, and never from
// timing or memory. Each header names its unit, so ranks that part get an error that names both.
//
// Gradients. A hook moves each to its Flat, which is reduce-scattered once all that the graph leads
// to have come. That happens in every pass, so accumulating never holds whole gradients.
//
// Joining. A rank that has run out of data must still serve the others. While ranks are joined,
// they vote before each collective, and those that have nothing to do follow the result.
//
// One thread at a time may use it: the program's, or autograd's while that one waits.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "fsdp/flat.h"

namespace gallop::fsdp {

struct Settings {
  // The ranks that divide the weights, those that have the same shard, and all of both.
  std::shared_ptr<dist::Communicator> shard, replicate, data;
  at::Device device;  // Of the gathered weights.
  at::Device home;    // Of the shards.
  bool keep_weights;  // From the forward pass to the backward pass.
  bool prefetch;
};

class Engine : public std::enable_shared_from_this<Engine> {
 public:
  explicit Engine(Settings settings);

  // engine.cpp

  // A unit that stays is dropped only when its weights change.
  size_t add_unit(bool stays);
  // Shards some parameters, which become views of the Flat's first copy.
  const Flat& add_flat(const std::string& name, size_t unit, const std::vector<std::string>& names,
                       const Tensors& parameters);
  void acquire(Gathered& copy);
  void release(Gathered& copy, bool written);
  // Returns the storage of a Flat's copy in another dtype, or none if that is not worth having.
  std::optional<c10::Storage> narrow_storage(size_t flat, at::ScalarType dtype);
  // Gathers some units, and keeps them until let_go(), which keeps what the first rank has written.
  void hold(const std::vector<int64_t>& units);
  void let_go();
  // Drops all that has been gathered, since the shards have changed or are about to.
  void invalidate();

  // backward.cpp

  // Without a loss, this rank follows the others through their pass.
  void backward(const std::optional<at::Tensor>& loss, bool sync);
  // Gives a hook to each trainable parameter that has none.
  void watch_gradients();
  void on_gradient(size_t flat, size_t member);

  // join.cpp

  void join();
  // Serves the other ranks until all have called it.
  void leave();

 private:
  struct Unit {
    bool stays;
    bool held = false;
    int returns = 0;  // How often in a row it has come back straight after the next one.
  };

  // What ranks vote on.
  struct Action {
    enum Kind { kGather, kReduce, kEndPass } kind;
    size_t flat = 0;
    at::ScalarType dtype = at::kFloat;
    bool sync = false;

    int64_t code() const;
    static Action of(int64_t code);
  };
  enum Waiting : int64_t { kLeading, kLeaving, kForAnyPass, kForSyncedPass };
  struct Vote {
    std::optional<Action> action;  // None if all ranks are waiting.
    Waiting waiting;               // The highest.
  };

  struct Reduction {
    size_t flat;
    dist::WorkPtr work;
    at::Tensor part;
  };

  using Transition = std::pair<size_t, size_t>;  // From one unit to another.
  static constexpr size_t kNowhere = SIZE_MAX;

  Flat::Copy& copy_of(size_t flat, at::ScalarType dtype);
  // A unit that is read between all the others, such as a shared table, is kept for the whole pass.
  bool is_shared(size_t unit) const { return units_[unit].returns >= 2; }
  void enter(size_t unit);
  void fetch(size_t flat, at::ScalarType dtype);
  dist::WorkPtr gather_into(const at::Tensor& whole, Flat& flat);
  void drop(Flat::Copy& copy);
  void drop_where(const std::function<bool(size_t unit)>& wanted);
  void forget_position();

  void begin_pass(const at::Tensor& loss);
  void reduce(size_t flat);
  void finish_reduction();
  void finish_averaging();
  void end_pass();
  void drop_unused_gradients();
  void abandon_pass();

  void forget_history();
  Vote vote(const std::optional<Action>& mine, Waiting waiting);
  void announce(const Action& action);
  // Serves the others until a pass ends that is as `sync` asks, or if that is not given, until all
  // ranks have left.
  void follow(std::optional<bool> sync);
  std::string describe(const Action& action) const;

  const Settings settings_;
  const at::Tensor reciprocal_;  // Of the number of shards.
  std::vector<Unit> units_;
  std::deque<Flat> flats_;
  std::vector<size_t> resident_;  // Flats that may have a gathered copy.

  Transition last_{kNowhere, kNowhere};
  // The copies that were read in the visit after each transition's own, the last time that it came.
  std::map<Transition, std::vector<std::pair<size_t, at::ScalarType>>> after_;
  std::vector<std::pair<size_t, at::ScalarType>>* visit_ =
      nullptr;  // The entry that is being filled.
  bool prefetch_due_ = false;
  bool holding_ = false;

  bool in_pass_ = false;
  bool sync_ = false;
  std::optional<Reduction> reducing_;
  dist::WorkPtr averaging_;  // Across replicas.
  bool joined_ = false;
  bool followed_ = false;  // Some rank has, in this pass.
};

}  // namespace gallop::fsdp
