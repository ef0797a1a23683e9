// Some parameters, end to end in one flat buffer, of which each rank keeps an equal chunk.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "compat/graph.h"
#include "dist/communicator.h"
#include "lazy/source.h"

namespace gallop::fsdp {

using dist::Tensors;

class Engine;
struct Flat;

// The whole of a flat buffer in one dtype. Its storage has memory only while it is gathered.
struct Gathered : lazy::Source {
  Gathered(std::weak_ptr<Engine> engine, size_t flat, at::ScalarType dtype)
      : engine(std::move(engine)), flat(flat), dtype(dtype) {}

  void acquire(const c10::Storage& storage) override;
  void release(bool written) override;
  at::Tensor cast(const at::Tensor& t, at::ScalarType dtype) override;
  const char* absence() const override;

  const std::weak_ptr<Engine> engine;
  const size_t flat;  // Its index in the engine.
  const at::ScalarType dtype;

  at::Tensor memory;       // Undefined unless it is here or on its way,
  dist::WorkPtr arriving;  // and this says which.
  int users = 0;           // Operators that are reading it.
};

struct Flat {
  // A Gathered and the storage that it is the Source of. The storage owns it, and not the reverse.
  struct Copy {
    std::shared_ptr<Gathered> state;
    c10::Storage storage;
  };

  struct Member {
    std::string name;
    at::Tensor parameter;  // A view of the first copy.
    int64_t offset;        // In the buffer.
    int64_t begin, end;    // This rank's elements, in the parameter's order in memory.
    at::Tensor shard;      // Those, as a leaf for the optimizer. Undefined if there are none.

    compat::NodePtr accumulator = {};  // Held, or autograd would drop it and its hook.
    bool arrived = false;              // Its gradient is in `gradients`.
    bool used = false;                 // It has had one on this rank in this pass.
    bool had_gradient = false;         // Its shard had one before this pass.
  };

  // Lays the parameters out, and copies this rank's chunk of them to `home`. It leaves them as they
  // are.
  Flat(std::string name, size_t unit, const std::vector<std::string>& names,
       const Tensors& parameters, int rank, int ranks, at::Device home);

  // Where a member lies in a tensor like the buffer, and its shard in one like the chunk.
  at::Tensor place_of(const Member& m, const at::Tensor& whole) const;
  at::Tensor place_of_shard(const Member& m, const at::Tensor& part) const;

  // Copies this rank's chunk back from the first copy, which has been written to.
  void keep_own_chunk();
  // Moves a parameter's gradient, times `factor`, to `gradients`.
  void take_gradient(Member& m, const at::Tensor& factor, at::Device device);
  // Returns `gradients`, with zeros for those that have not arrived, and forgets it.
  at::Tensor release_gradients(at::Device device);
  // Adds the shards' gradients to a reduced chunk, and makes them views of it.
  void absorb(const at::Tensor& reduced);

  const std::string name;  // For the headers of its collectives.
  const size_t unit;
  std::vector<Member> members;
  int64_t length = 0;  // Of the buffer, padded to a multiple of the ranks.
  int64_t first = 0;   // Where this rank's chunk begins.
  at::Tensor chunk;
  bool written = false;      // While it was held.
  std::vector<Copy> copies;  // The first has the parameters' dtype.

  at::Tensor gradients;   // Like the buffer, while a backward pass fills it.
  int waiting = 0;        // Members that the pass has yet to reach.
  bool reached = false;   // By this pass's graph, and not yet reduced.
  bool reduced = false;   // In this pass.
  bool unsynced = false;  // The shards have gradients that other replicas have not seen.
};

}  // namespace gallop::fsdp
