#include "nccl.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <c10/core/StreamGuard.h>

#include <cstring>
#include <iostream>
#include <thread>

#include "dist/nccl.h"
#include "kernels.h"
#include "memory.h"
#include "mesh.h"
#include "streams.h"

namespace simulator {
namespace {

using namespace std::chrono_literals;
using at::Tensor;
using Tensors = std::vector<Tensor>;
using ByRank = std::map<int, Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

std::atomic<int64_t> calls_until_fault = -1;
std::atomic<NcclFault> coming_fault;

int numberIn(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::atoi(text) : otherwise;
}

// What the backend shares with its queued calls.
struct Communicator {
  explicit Communicator(const gallop::dist::NcclSettings& settings)
      : mesh(*settings.store, settings.rank, static_cast<int>(settings.global_ranks.size())) {}

  void hangUntilAborted() const {
    while (!mesh.aborted()) std::this_thread::sleep_for(1ms);
  }

  Mesh mesh;
  std::atomic<bool> failed = false;
};

// One rank's part in a call. It exchanges with the ranks that either map names.
struct Transfer {
  std::string signature;  // Which those ranks' calls must share.
  ByRank sent = {};
  ByRank received = {};
  // If set, what arrives is instead combined into the one tensor in `received`.
  std::optional<c10d::ReduceOp> reduction = std::nullopt;
  std::vector<int> ranks = {};
};

Tensor combine(const Tensor& a, const Tensor& b, const c10d::ReduceOp& op) {
  if (op == c10d::ReduceOp::SUM) return a.add(b);
  if (op == c10d::ReduceOp::PRODUCT) return a.mul(b);
  return op == c10d::ReduceOp::MIN ? at::minimum(a, b) : at::maximum(a, b);
}

// Runs on the stream, with host views of the tensors.
void carryOut(Communicator& communicator, const Transfer& transfer) {
  const PlainKernels plain;
  const std::string head = transfer.signature + '\n';
  Mesh::Messages outgoing;
  for (const int rank : transfer.ranks) outgoing[rank] = head;
  for (const auto& [rank, t] : transfer.sent) {
    outgoing[rank].append(static_cast<const char*>(t.const_data_ptr()), t.nbytes());
  }
  const auto incoming = communicator.mesh.exchange(outgoing);
  const auto differs = [&](const auto& message) { return !message.second.starts_with(head); };
  if (!incoming || std::ranges::any_of(*incoming, differs)) return communicator.hangUntilAborted();
  if (communicator.failed) return;

  Tensor total;
  for (const auto& [rank, target] : transfer.received) {
    const std::string_view payload = std::string_view(incoming->at(rank)).substr(head.size());
    if (payload.size() != target.nbytes()) return communicator.hangUntilAborted();
    const Tensor part = at::empty(target.sizes(), target.options());
    if (!payload.empty()) std::memcpy(part.mutable_data_ptr(), payload.data(), payload.size());
    total =
        transfer.reduction && total.defined() ? combine(total, part, *transfer.reduction) : part;
    target.copy_(total);
  }
}

class Work final : public c10d::Work {
 public:
  Work(std::shared_ptr<Communicator> communicator, Mark end, const Tensors& outputs)
      : communicator_(std::move(communicator)),
        end_(end),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                         std::vector{end.stream.device()})) {
    const c10::StreamGuard guard(end.stream);
    future_->markCompleted(outputs);
  }

  bool isCompleted() override {
    if (communicator_->failed && !communicator_->mesh.aborted()) {
      const std::lock_guard lock(mutex_);
      exception_ = std::make_exception_ptr(
          std::runtime_error("NCCL error: remote process exited or there was a network error"));
    }
    return exception() || reached(end_);
  }

  bool wait(std::chrono::milliseconds) override {
    block(currentStream(end_.stream.device()), end_);
    held->clear();
    if (exception()) std::rethrow_exception(exception());
    return true;
  }

  Tensors result() override { return future_->value().toTensorVector(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

  // The call's tensors, which stay allocated until a stream waits for it or it has run.
  struct Held {
    void clear() {
      const std::lock_guard lock(mutex);
      tensors.clear();
    }
    std::mutex mutex;
    Tensors tensors;
  };
  std::shared_ptr<Held> held;

 private:
  const std::shared_ptr<Communicator> communicator_;
  const Mark end_;
  const c10::intrusive_ptr<c10::ivalue::Future> future_;
};

class Backend final : public c10d::Backend {
 public:
  explicit Backend(const gallop::dist::NcclSettings& settings)
      : c10d::Backend(settings.rank, static_cast<int>(settings.global_ranks.size())),
        communicator_(std::make_shared<Communicator>(settings)),
        stream_(streamFromPool(settings.device)) {
    const std::string gpu = std::to_string(physicalIndex(stream_.device_index()));
    const auto gpus = tellEveryone(gpu);
    for (const auto& [rank, theirs] : gpus.value()) {
      TORCH_CHECK(rank == rank_ || theirs != gpu,
                  "NCCL error: invalid usage. Duplicate GPU detected", " : rank ", rank_,
                  " and rank ", rank, " both on CUDA device ", gpu);
    }
    watchdog_ = std::thread([this] { watch(); });
  }

  ~Backend() override {
    abort();
    watchdog_.join();
  }

  const std::string getBackendName() const override { return "simulated nccl"; }
  c10d::ErrorType getError() override { return error_; }
  void abort() override { communicator_->mesh.abort(); }

  void shutdown() override {
    await(markOf(stream_));
    tellEveryone("shutdown");
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const ByRank all = same(tensors.at(0));
    return start({describe("allreduce", tensors[0], options.reduceOp), all, all, options.reduceOp});
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const int root = options.rootRank;
    return start({describe(c10::str("reduce to ", root), tensors.at(0), options.reduceOp),
                  {{root, tensors[0]}},
                  rank_ == root ? same(tensors[0]) : ByRank(),
                  options.reduceOp});
  }

  WorkPtr _reduce_scatter_base(Tensor& out, Tensor& in,
                               const c10d::ReduceScatterOptions& options) override {
    return start({describe("reduce_scatter", out, options.reduceOp), parts(in, {}), same(out),
                  options.reduceOp});
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const int root = options.rootRank;
    return start({describe(c10::str("broadcast from ", root), tensors.at(0)),
                  rank_ == root ? same(tensors[0]) : ByRank(),
                  {{root, tensors[0]}}});
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions&) override {
    return start({describe("allgather", inputs.at(0)), same(inputs[0]), each(outputs.at(0))});
  }

  WorkPtr _allgather_base(Tensor& out, Tensor& in, const c10d::AllgatherOptions&) override {
    return start({describe("allgather", in), same(in), parts(out, {})});
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    const int root = options.rootRank;
    return start({describe(c10::str("gather to ", root), inputs.at(0)),
                  {{root, inputs[0]}},
                  rank_ == root ? each(outputs.at(0)) : ByRank()});
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    const int root = options.rootRank;
    return start({describe(c10::str("scatter from ", root), outputs.at(0)),
                  rank_ == root ? each(inputs.at(0)) : ByRank(),
                  {{root, outputs[0]}}});
  }

  WorkPtr alltoall_base(Tensor& out, Tensor& in, std::vector<int64_t>& out_sizes,
                        std::vector<int64_t>& in_sizes, const c10d::AllToAllOptions&) override {
    return start({"alltoall", parts(in, in_sizes), parts(out, out_sizes)});
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    return start({c10::str("send from ", rank_), {{peer, tensors.at(0)}}, {}, {}, {peer}});
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return start({c10::str("send from ", peer), {}, {{peer, tensors.at(0)}}, {}, {peer}});
  }

 private:
  static std::string describe(const std::string& call, const Tensor& t,
                              const c10d::ReduceOp& op = {}) {
    return c10::str(call, ' ', t.scalar_type(), ' ', t.numel(), ' ', static_cast<int>(op.op_));
  }

  ByRank each(const Tensors& tensors) const {
    TORCH_CHECK(std::ssize(tensors) == size_, "expected one tensor for each rank");
    ByRank by_rank;
    for (int rank = 0; rank < size_; ++rank) by_rank[rank] = tensors[rank];
    return by_rank;
  }

  ByRank same(const Tensor& t) const { return each(Tensors(size_, t)); }

  // Without sizes, the parts are equal.
  ByRank parts(const Tensor& whole, std::vector<int64_t> sizes) const {
    if (sizes.empty()) sizes.assign(size_, whole.numel() / size_);
    return each(whole.view(-1).split_with_sizes(sizes));
  }

  std::optional<Mesh::Messages> tellEveryone(const std::string& text) {
    Mesh::Messages outgoing;
    for (int rank = 0; rank < size_; ++rank) outgoing[rank] = text;
    return communicator_->mesh.exchange(outgoing);
  }

  WorkPtr start(Transfer transfer) {
    TORCH_CHECK(!communicator_->mesh.aborted(), "NCCL communicator was aborted on rank ", rank_);
    if (transfer.ranks.empty()) {
      for (int rank = 0; rank < size_; ++rank) transfer.ranks.push_back(rank);
    }
    Tensors outputs;
    if (!transfer.received.empty()) outputs.push_back(transfer.received.begin()->second);
    const auto held = std::make_shared<Work::Held>();
    for (ByRank* tensors : {&transfer.sent, &transfer.received}) {
      for (auto& [rank, t] : *tensors) {
        TORCH_CHECK(t.is_cuda() && !t.is_sparse(), "Tensors must be CUDA and dense");
        TORCH_CHECK(t.is_contiguous(), "Tensors must be contiguous");
        TORCH_CHECK(t.device() == stream_.device(), "Tensor found on device ", t.device(),
                    " but backend constrained to ", stream_.device());
        held->tensors.push_back(std::exchange(t, hostView(t, stream_)));
      }
    }

    const std::optional<NcclFault> fault =
        calls_until_fault-- == 0 ? std::optional(coming_fault.load()) : std::nullopt;
    block(stream_, markOf(currentStream(stream_.device())));
    launch(stream_, [communicator = communicator_, transfer = std::move(transfer), fault, held] {
      if (fault == NcclFault::kError) communicator->failed = true;
      if (fault == NcclFault::kStall) communicator->hangUntilAborted();
      carryOut(*communicator, transfer);
      held->clear();
    });
    const auto work = c10::make_intrusive<Work>(communicator_, markOf(stream_), outputs);
    work->held = held;
    return work;
  }

  void watch() {
    const int handling = numberIn("TORCH_NCCL_ASYNC_ERROR_HANDLING", 3);
    const int dump_wait = numberIn("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15'000);
    while (!communicator_->failed && !communicator_->mesh.aborted()) {
      std::this_thread::sleep_for(100ms);
    }
    if (!communicator_->failed) return;
    error_ = c10d::ErrorType::COMM_ERROR;
    std::this_thread::sleep_for(4 * dump_wait * 1ms);
    if (handling == 1 || handling == 2) abort();
    if (handling == 1 || handling == 3) {
      std::cerr << "The NCCL watchdog is taking the entire process down.\n";
      std::_Exit(134);
    }
  }

  const std::shared_ptr<Communicator> communicator_;
  const c10::Stream stream_;
  std::atomic<c10d::ErrorType> error_ = c10d::ErrorType::SUCCESS;
  std::thread watchdog_;
};

const bool kNcclInstalled = [] {
  gallop::dist::nccl_api.version = [] { return uint64_t{2} << 32; };
  gallop::dist::nccl_api.connect =
      [](const gallop::dist::NcclSettings& settings) -> c10::intrusive_ptr<c10d::Backend> {
    return c10::make_intrusive<Backend>(settings);
  };
  return true;
}();

}  // namespace

void breakNccl(int64_t healthy, NcclFault fault) {
  coming_fault = fault;
  calls_until_fault = healthy;
}

}  // namespace simulator
