// The functions that torch/dist calls.
#include "dist.h"

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "binding.h"
#include "dist_communicator.h"
#include "dist_store.h"

namespace gallop::dist {
namespace {

using GroupRef = const std::shared_ptr<Group>&;
using StoreRef = const std::shared_ptr<Store>&;
using WorkRef = const std::shared_ptr<WorkPtr>&;
using Milliseconds = std::chrono::milliseconds;

std::shared_ptr<Store> openStore(const std::string& host, const c10d::TCPStoreOptions& options) {
  return std::make_shared<Store>(Store{c10::make_intrusive<c10d::TCPStore>(host, options)});
}

void defineStore() {
  // Takes over `listener`, so that Go decides which interfaces are served.
  define("store.serve", [](const std::string& host, uint16_t port, int listener) {
    c10d::TCPStoreOptions options;
    options.port = port;
    options.isServer = true;
    options.waitWorkers = false;
    options.masterListenFd = listener;
    return openStore(host, options);
  });
  // With `workers`, it reports in, as a PyTorch server expects of each rank.
  define("store.connect", [](const std::string& host, uint16_t port, std::optional<size_t> workers,
                             int64_t timeout) {
    c10d::TCPStoreOptions options;
    options.port = port;
    options.numWorkers = workers;
    options.timeout = Milliseconds(timeout);
    return openStore(host, options);
  });
  define("store.set", [](StoreRef s, const std::string& key, const std::string& value) {
    s->store->set(key, value);
  });
  // Does not wait: a key that is not there reads as empty.
  define("store.peek", [](StoreRef s, const std::string& key) {
    return s->store->check({key}) ? s->store->get_to_str(key) : std::string();
  });
}

// Listens on the named `interfaces`, else on `address`, else where the host's name resolves.
std::shared_ptr<BackendPtr> connectGloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                        int size, const std::vector<std::string>& interfaces,
                                        const std::string& address, Milliseconds timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(timeout);
  for (const std::string& name : interfaces) {
    options->devices.push_back(Gloo::createDeviceForInterface(name));
  }
  if (interfaces.empty()) {
    options->devices.push_back(address.empty() ? Gloo::createDefaultDevice()
                                               : Gloo::createDeviceForHostname(address));
  }
  options->threads = 1;  // A Communicator runs one collective at a time.
  return std::make_shared<BackendPtr>(c10::make_intrusive<Gloo>(store, rank, size, options));
}

void defineGroup() {
  define("gloo.connect", [](StoreRef s, const std::string& group, int rank, int size,
                            const std::vector<std::string>& interfaces, const std::string& address,
                            int64_t timeout) {
    return connectGloo(s->of(group, "cpu"), rank, size, interfaces, address, Milliseconds(timeout));
  });
  // For what ranks must know of each other before they form a group. The texts have one length.
  define("gloo.all_gather", [](const std::shared_ptr<BackendPtr>& gloo, const std::string& mine) {
    const std::vector<char> all = allGatherPlain(**gloo, std::vector(mine.begin(), mine.end()));
    return std::string(all.begin(), all.end());
  });
  define("dist.segment_size", [](size_t ranks) { return SharedMemory::segmentSize(ranks); });
  // Takes the backends out of their handles.
  define("dist.new",
         [](int rank, std::vector<int64_t> names, std::optional<std::shared_ptr<BackendPtr>> gloo,
            int gloo_contexts, std::optional<std::shared_ptr<BackendPtr>> nccl, int segment,
            bool checks, bool as_pytorch) {
           Transports transports{gloo ? std::move(**gloo) : BackendPtr(), gloo_contexts,
                                 nccl ? std::move(**nccl) : BackendPtr(), segment};
           return makeGroup(std::make_shared<Communicator>(
               rank, std::move(names), std::move(transports), checks, as_pytorch));
         });
  define("dist.status", [](GroupRef g) {
    const Status s = g->communicator->status();
    return std::tuple(static_cast<int>(s.fault), s.reason, s.started, s.finished, s.call, s.peer,
                      s.seconds, s.number, s.headers);
  });
  define_raw("dist.uncompared", [](Reader& in, Writer& out) {
    for (const auto& call : in.read<std::shared_ptr<Group>>()->communicator->uncompared())
      out.write(call);
  });
  define("dist.poll_nccl", [](GroupRef g) { g->communicator->pollNccl(); });
  define("dist.drain", [](GroupRef g) { g->communicator->drain(); });
  define("dist.depart", [](GroupRef g, int64_t calls) { g->communicator->depart(calls); });
  define("dist.abort", [](GroupRef g, const std::string& why) { g->communicator->abort(why); });
  define("dist.close", [](GroupRef g) { g->communicator->close(); });
}

Request requestOf(GroupRef g, uint8_t kind, Tensors tensors, int64_t op, int64_t root) {
  TORCH_CHECK(op >= 0 && op <= static_cast<int>(Op::kProduct), "unknown reduction ", op);
  return g->communicator->request(static_cast<Kind>(kind), std::move(tensors), static_cast<Op>(op),
                                  root);
}

at::Tensor tensorOf(Bytes bytes) {
  at::Tensor t = at::empty({static_cast<int64_t>(bytes.size)}, at::kByte);
  if (bytes.size > 0) std::memcpy(t.data_ptr(), bytes.data, bytes.size);
  return t;
}

void defineOperations() {
  define("dist.run", [](GroupRef g, uint8_t kind, Tensors tensors, int64_t op, int64_t root) {
    return g->communicator->run(requestOf(g, kind, std::move(tensors), op, root));
  });
  define("dist.start", [](GroupRef g, uint8_t kind, Tensors tensors, int64_t op, int64_t root) {
    return std::make_shared<WorkPtr>(
        g->communicator->start(requestOf(g, kind, std::move(tensors), op, root), /*eager=*/false));
  });
  define("work.done", [](WorkRef work) { return (*work)->isCompleted(); });
  define("work.wait", [](WorkRef work, bool wants_result) {
    (*work)->wait();
    return wants_result ? (*work)->result() : Tensors();
  });
  // The numbers come and go as separate values, which costs Go no allocation.
  define_raw("dist.reduce_floats", [](Reader& in, Writer& out) {
    const auto g = in.read<std::shared_ptr<Group>>();
    const auto op = in.read<int64_t>();
    const at::Tensor t = at::empty({in.read<int64_t>()}, at::kDouble);
    const std::span values(t.data_ptr<double>(), t.numel());
    for (double& value : values) value = in.read<double>();
    g->communicator->run(requestOf(g, static_cast<uint8_t>(Kind::kAllReduceFloats), {t}, op, 0));
    for (const double value : values) out.write(value);
  });
  define("dist.exchange_values", [](GroupRef g, uint8_t kind, int64_t root, Bytes encoded) {
    std::vector<std::string> all;
    for (const at::Tensor& t :
         g->communicator->run(requestOf(g, kind, {tensorOf(encoded)}, 0, root))) {
      const auto* data = static_cast<const char*>(t.data_ptr());
      all.emplace_back(data, data + t.nbytes());
    }
    return all;
  });
}

const Definitions kDistFunctions{[] {
  defineStore();
  defineGroup();
  defineOperations();
}};

}  // namespace
}  // namespace gallop::dist
