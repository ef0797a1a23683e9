// A process group, as the rest of the shim sees it.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace gallop::dist {

class Communicator;

// What Go holds for a dist.Group: a function takes it as std::shared_ptr<gallop::dist::Group>.
struct Group {
  std::shared_ptr<Communicator> communicator;

  // Offers allreduce (sparse too), broadcast, allgather, _allgather_base, _reduce_scatter_base and
  // barrier, on one tensor each, for CPU and CUDA. Calls are checked and ordered with those made
  // from Go, and their works and futures fail when the group does. A call may block until the other
  // ranks make it: on shared memory the work is done before it returns. On NCCL it never does.
  c10::intrusive_ptr<c10d::ProcessGroup> process_group;
};

std::shared_ptr<Group> make_group(std::shared_ptr<Communicator> communicator);

}  // namespace gallop::dist
