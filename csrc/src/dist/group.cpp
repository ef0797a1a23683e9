// Presents a Communicator as a c10d backend, which is what c10d::Reducer talks to.
#include "dist/group.h"

#include "dist/communicator.h"

namespace gallop::dist {
namespace {

Op op_of(const c10d::ReduceOp& op) {
  const c10d::ReduceOp::RedOpType type = op;
  switch (type) {
    case c10d::ReduceOp::SUM:
      return Op::kSum;
    case c10d::ReduceOp::AVG:
      return Op::kAverage;
    case c10d::ReduceOp::MIN:
      return Op::kMin;
    case c10d::ReduceOp::MAX:
      return Op::kMax;
    case c10d::ReduceOp::PRODUCT:
      return Op::kProduct;
    default:
      TORCH_CHECK(false, "unsupported reduction ", static_cast<int>(type));
  }
}

template <typename T>
const T& only(const std::vector<T>& list) {
  TORCH_CHECK(list.size() == 1, "expected one tensor a rank, not ", list.size());
  return list[0];
}

class Backend : public c10d::Backend {
 public:
  explicit Backend(std::shared_ptr<Communicator> communicator)
      : c10d::Backend(communicator->rank(), communicator->size()),
        communicator_(std::move(communicator)) {}

  const std::string getBackendName() const override { return "gallop"; }
  uint64_t getSequenceNumberForGroup() override { return communicator_->status().started; }
  void abort() override { communicator_->abort("the group was aborted"); }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start(Kind::kAllReduce, {only(tensors)}, op_of(options.reduceOp));
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start(Kind::kBroadcast, {only(tensors)}, Op::kSum, options.rootRank);
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions&) override {
    TORCH_CHECK(only(outputs).size() == static_cast<size_t>(size_), "expected one output a rank");
    WorkPtr work = start(Kind::kAllGather, {only(inputs)});
    work->wait();
    const Tensors gathered = work->result();
    const c10::NoGradGuard no_grad;
    for (int r = 0; r < size_; ++r) outputs[0][r].copy_(gathered[r]);
    return work;
  }

  WorkPtr _allgather_base(at::Tensor& out, at::Tensor& in, const c10d::AllgatherOptions&) override {
    return start(Kind::kAllGatherInto, {out, in});
  }

  WorkPtr _reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                               const c10d::ReduceScatterOptions& options) override {
    return start(Kind::kReduceScatter, {out, in}, op_of(options.reduceOp));
  }

  WorkPtr barrier(const c10d::BarrierOptions&) override { return start(Kind::kBarrier, {}); }

 private:
  WorkPtr start(Kind kind, Tensors tensors, Op op = Op::kSum, int64_t root = 0) {
    return communicator_->start(communicator_->update_request(kind, std::move(tensors), op, root),
                                /*eager=*/true);
  }

  const std::shared_ptr<Communicator> communicator_;
};

}  // namespace

std::shared_ptr<Group> make_group(std::shared_ptr<Communicator> communicator) {
  auto group = c10::make_intrusive<c10d::ProcessGroup>(communicator->rank(), communicator->size());
  const BackendPtr backend = c10::make_intrusive<Backend>(communicator);
  group->setDefaultBackend(c10d::ProcessGroup::CUSTOM);
  for (const auto device : {c10::kCPU, c10::kCUDA}) {
    group->setBackend(device, c10d::ProcessGroup::CUSTOM, backend);
  }
  return std::make_shared<Group>(Group{std::move(communicator), std::move(group)});
}

}  // namespace gallop::dist
