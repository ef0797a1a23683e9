// Presents a Communicator as a c10d process group, which is what c10d::Reducer talks to. So its
// calls are checked and ordered with those made from Go, and fail when the group does.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "dist/communicator.h"

namespace gallop::parallel {

// It has only the calls that DistributedDataParallel makes. One may block until the other ranks
// make it: on shared memory the work is done before it returns. On NCCL it never is.
class Backend : public c10d::Backend {
 public:
  explicit Backend(std::shared_ptr<dist::Communicator> group)
      : c10d::Backend(group->rank(), group->size()), group_(std::move(group)) {}

  const std::string getBackendName() const override { return "gallop"; }
  uint64_t getSequenceNumberForGroup() override { return group_->status().started; }

  // The reducer does not say which bucket it sends, but it sends each once a pass, and in order.
  void begin_pass() { buckets_sent_ = 0; }

  dist::WorkPtr allreduce(dist::Tensors& bucket, const c10d::AllreduceOptions& options) override {
    TORCH_CHECK(options.reduceOp == c10d::ReduceOp::SUM, "the reducer was expected to sum");
    ++buckets_sent_;
    return start("gradients of bucket " + std::to_string(buckets_sent_), GALLOP_ALL_REDUCE, bucket);
  }

  dist::WorkPtr allreduce_sparse(dist::Tensors& bucket,
                                 const c10d::AllreduceOptions& options) override {
    return allreduce(bucket, options);
  }

  dist::WorkPtr broadcast(dist::Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start("copying a rank's model", GALLOP_BROADCAST, tensors, options.rootRank);
  }

  dist::WorkPtr allgather(std::vector<dist::Tensors>& outputs, dist::Tensors& inputs,
                          const c10d::AllgatherOptions&) override {
    dist::WorkPtr work = start("comparing the models", GALLOP_ALL_GATHER, inputs);
    work->wait();
    const dist::Tensors gathered = work->result();
    const c10::NoGradGuard no_grad;
    for (int r = 0; r < size_; ++r) outputs.at(0).at(r).copy_(gathered[r]);
    return work;
  }

 private:
  dist::WorkPtr start(std::string_view purpose, dist::Kind kind, const dist::Tensors& tensors,
                      int64_t root = 0) {
    TORCH_CHECK(tensors.size() == 1, "expected one tensor a rank, not ", tensors.size());
    return group_->start(group_->update_request(purpose, kind, tensors, GALLOP_SUM, root),
                         /*eager=*/true);
  }

  const std::shared_ptr<dist::Communicator> group_;
  int buckets_sent_ = 0;
};

using ProcessGroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

inline ProcessGroupPtr process_group_of(const dist::BackendPtr& backend) {
  auto group = c10::make_intrusive<c10d::ProcessGroup>(backend->getRank(), backend->getSize());
  group->setDefaultBackend(c10d::ProcessGroup::CUSTOM);
  for (const auto device : {c10::kCPU, c10::kCUDA}) {
    group->setBackend(device, c10d::ProcessGroup::CUSTOM, backend);
  }
  return group;
}

}  // namespace gallop::parallel
