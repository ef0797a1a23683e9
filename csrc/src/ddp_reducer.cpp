// Gives every rank the whole averaged gradient, through c10d::Reducer.
#include <algorithm>
#include <limits>
#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "compat.h"
#include "ddp.h"

namespace gallop::ddp {
namespace {

class Reducer : public c10d::Reducer {
 public:
  using c10d::Reducer::Reducer;

  // Otherwise it records the order of every pass, for a rebuild.
  void fixBuckets() { has_rebuilt_bucket_ = true; }
  void forgetOrder() {
    rebuilt_params_.clear();
    rebuilt_param_indices_.clear();
  }
  bool inBucket(size_t index, const at::Tensor& grad) const {
    return grad.is_alias_of(buckets_[variable_locators_[index].bucket_index].gradients);
  }
};

// The arithmetic of PyTorch's fp16_compress_hook. The reducer widens the result as it copies it.
class Compressor : public c10d::CppCommHookInterface<c10::intrusive_ptr<c10d::ProcessGroup>> {
 public:
  Compressor(c10::intrusive_ptr<c10d::ProcessGroup> group, at::ScalarType dtype)
      : CppCommHookInterface(std::move(group)), dtype_(dtype) {}

  c10::intrusive_ptr<c10::ivalue::Future> runHook(c10d::GradBucket& bucket) override {
    const at::Tensor& whole = bucket.getBuffer();
    const bool narrows = !whole.is_sparse() && whole.element_size() > 2 &&
                         bucket.getParameters().front().is_floating_point();
    Tensors sent{(narrows ? whole.to(dtype_) : whole).div_(state_->getSize())};
    return state_->allreduce(sent)->getFuture();
  }

 private:
  const at::ScalarType dtype_;
};

class Replica : public Synchronizer {
 public:
  explicit Replica(Reader& in)
      : Synchronizer(Spec(in)),
        first_bucket_bytes_(in.read<size_t>()),
        sparse_(in.read<std::vector<bool>>()),
        views_(in.read<bool>()),
        as_pytorch_(in.read<bool>()),
        position_(sparse_.size()) {}

  void rebuildBuckets() {
    if (reducer_) reducer_->rebuild_buckets();
  }

 private:
  void select(const Indices& active) override {
    reducer_.reset();
    Tensors parameters;
    std::vector<bool> sparse;
    std::unordered_map<size_t, std::string> names;
    for (const size_t i : active) {
      position_[i] = parameters.size();
      names[parameters.size()] = spec().names[i];
      parameters.push_back(spec().parameters[i]);
      sparse.push_back(sparse_[i]);
    }
    const c10::NoGradGuard no_grad;
    auto buckets =
        as_pytorch_ ? pytorchBuckets(parameters, sparse) : ownBuckets(parameters, sparse);
    reducer_ = compat::makeReducer<Reducer>(
        std::move(parameters), std::move(buckets), spec().group->process_group, std::move(sparse),
        static_cast<int64_t>(spec().bucket_bytes), /*find_unused_parameters=*/false, views_,
        std::move(names), static_cast<int64_t>(first_bucket_bytes_),
        /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false);
    reducer_->remove_autograd_hooks();  // ready() stands in for them.
    if (!as_pytorch_ || spec().search == Search::kEachPass) reducer_->fixBuckets();
    if (spec().compression) {
      reducer_->register_comm_hook(
          std::make_unique<Compressor>(spec().group->process_group, *spec().compression));
    }
    reductions_ = 0;
  }

  // The last parameter comes first, as gradients tend to. The layout depends on the model alone, so
  // a restarted job adds in the same order.
  std::vector<Indices> ownBuckets(const Tensors& parameters,
                                  const std::vector<bool>& sparse) const {
    auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(
        {parameters.rbegin(), parameters.rend()}, {first_bucket_bytes_, spec().bucket_bytes},
        {sparse.rbegin(), sparse.rend()}));
    for (Indices& bucket : buckets) {
      for (size_t& index : bucket) index = parameters.size() - 1 - index;
    }
    return buckets;
  }

  // The layout that DistributedDataParallel starts with.
  std::vector<Indices> pytorchBuckets(const Tensors& parameters,
                                      const std::vector<bool>& sparse) const {
    const Indices limits = spec().search == Search::kEachPass
                               ? Indices{first_bucket_bytes_, spec().bucket_bytes}
                               : Indices{std::numeric_limits<int64_t>::max()};
    auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(parameters, limits, sparse));
    std::ranges::reverse(buckets);
    return buckets;
  }

  void open() override { reducer_->prepare_for_backward({}); }

  void ready(size_t index) override {
    const at::Tensor& parameter = spec().parameters[index];
    at::Tensor& grad = parameter.mutable_grad();
    if (sparse_[index]) {
      if (!grad.defined()) {
        grad = at::empty({0}, parameter.options().layout(at::kSparse));
        grad.sparse_resize_and_clear_(parameter.sizes(), 1, parameter.dim() - 1);
      } else if (!grad.is_sparse()) {
        grad = grad.to_sparse(1);  // The table is tied to a dense layer.
      }
    } else if (grad.defined() && grad.is_sparse()) {
      grad = grad.to_dense();
    } else if (grad.defined() && reducer_->inBucket(position_[index], grad)) {
      // The reducer would divide this one, but multiplies any other by a reciprocal. The bits must
      // not depend on whether the gradient was cleared, zeroed or lost in a restart.
      grad = grad.clone();
    }
    reducer_->autograd_hook(position_[index]);
  }

  void close(const Indices& unused) override {
    reducer_->check_finalized();
    for (const size_t i : unused) spec().parameters[i].mutable_grad().reset();
    // For a static graph, PyTorch takes the order from the second pass.
    if (++reductions_ == 1 && spec().search == Search::kFirstPass) reducer_->forgetOrder();
  }

  const size_t first_bucket_bytes_;
  const std::vector<bool> sparse_;
  const bool views_;
  const bool as_pytorch_;
  Indices position_;  // Of each parameter among the reducer's.
  int64_t reductions_ = 0;
  std::unique_ptr<Reducer> reducer_;
};

using GroupRef = const std::shared_ptr<dist::Group>&;

const Definitions kDdpReducerFunctions{[] {
  define_raw("ddp.replicate", [](Reader& in, Writer& out) {
    const std::shared_ptr<Synchronizer> replica = std::make_shared<Replica>(in);
    replica->begin();
    replica->accumulate();
    out.write(replica);
  });

  // The other steps of DistributedDataParallel, for a job that has Python ranks.
  define("ddp.pytorch_verify", [](GroupRef group, const Tensors& parameters) {
    c10d::verify_params_across_processes(group->process_group, parameters, std::nullopt);
  });
  define("ddp.pytorch_broadcast", [](GroupRef group, Tensors tensors) {
    for (at::Tensor& t : tensors) t = t.variable_data();
    c10d::broadcast_coalesced(group->process_group, tensors, 250 << 20);
  });
  define("ddp.pytorch_rebuild", [](const std::shared_ptr<Synchronizer>& replica) {
    dynamic_cast<Replica&>(*replica).rebuildBuckets();
  });
}};

}  // namespace
}  // namespace gallop::ddp
