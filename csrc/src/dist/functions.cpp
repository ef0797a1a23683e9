// The functions on stores and process groups that Go calls.
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "compat/gloo.h"
#include "core/binding.h"
#include "dist/communicator.h"
#include "dist/group.h"
#include "dist/store.h"

namespace gallop::dist {
namespace {

using GroupRef = const std::shared_ptr<Group>&;
using StoreRef = const std::shared_ptr<Store>&;
using WorkRef = const std::shared_ptr<WorkPtr>&;
using Milliseconds = std::chrono::milliseconds;

std::shared_ptr<Store> open_store(const std::string& host, const c10d::TCPStoreOptions& options) {
  return std::make_shared<Store>(Store{c10::make_intrusive<c10d::TCPStore>(host, options)});
}

void define_store() {
  // Takes over `listener`, so that Go decides which interfaces are served.
  define("store.serve", [](const std::string& host, uint16_t port, int listener) {
    c10d::TCPStoreOptions options;
    options.port = port;
    options.isServer = true;
    options.waitWorkers = false;
    options.masterListenFd = listener;
    return open_store(host, options);
  });
  // With `workers`, it reports in, as a PyTorch server expects of each rank.
  define("store.connect", [](const std::string& host, uint16_t port, std::optional<size_t> workers,
                             int64_t timeout) {
    c10d::TCPStoreOptions options;
    options.port = port;
    options.numWorkers = workers;
    options.timeout = Milliseconds(timeout);
    return open_store(host, options);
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
std::shared_ptr<BackendPtr> connect_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                         int size, const std::vector<std::string>& interfaces,
                                         const std::string& address, Milliseconds timeout) {
  using Gloo = compat::GlooBackend;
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

void define_group() {
  define("gloo.connect", [](StoreRef s, const std::string& group, int rank, int size,
                            const std::vector<std::string>& interfaces, const std::string& address,
                            int64_t timeout) {
    return connect_gloo(s->of(group, "cpu"), rank, size, interfaces, address,
                        Milliseconds(timeout));
  });
  // For what ranks must know of each other before they form a group. The texts have one length.
  define("gloo.all_gather", [](const std::shared_ptr<BackendPtr>& gloo, const std::string& mine) {
    const std::vector<char> all = all_gather_plain(**gloo, std::vector(mine.begin(), mine.end()));
    return std::string(all.begin(), all.end());
  });
  define("dist.segment_size", SharedMemory::segment_size);
  // Takes the backends out of their handles.
  define("dist.new", [](int rank, std::vector<int64_t> global_ranks,
                        std::optional<std::shared_ptr<BackendPtr>> gloo, int gloo_contexts,
                        std::optional<std::shared_ptr<BackendPtr>> nccl, int segment, bool checks,
                        bool as_pytorch) {
    Transports transports{gloo ? std::move(**gloo) : BackendPtr(), gloo_contexts,
                          nccl ? std::move(**nccl) : BackendPtr(), segment};
    return make_group(std::make_shared<Communicator>(rank, std::move(global_ranks),
                                                     std::move(transports), checks, as_pytorch));
  });
  define("dist.status", [](GroupRef g) {
    const Status s = g->communicator->status();
    return std::tuple(static_cast<int>(s.fault), s.reason, s.started, s.finished, s.call, s.peer,
                      s.seconds, s.number, s.headers);
  });
  define("dist.uncompared", [](GroupRef g, core::Writer& out) {
    for (const auto& call : g->communicator->uncompared()) out.write(call);
  });
  define("dist.poll_nccl", [](GroupRef g) { g->communicator->poll_nccl(); });
  define("dist.drain", [](GroupRef g) { g->communicator->drain(); });
  define("dist.depart", [](GroupRef g, int64_t calls) { g->communicator->depart(calls); });
  define("dist.abort", [](GroupRef g, const std::string& why) { g->communicator->abort(why); });
  define("dist.close", [](GroupRef g) { g->communicator->close(); });
}

Request request_of(GroupRef g, uint8_t kind, Tensors tensors, int64_t op, int64_t root) {
  TORCH_CHECK(op >= 0 && op <= static_cast<int>(Op::kProduct), "unknown reduction ", op);
  return g->communicator->request(static_cast<Kind>(kind), std::move(tensors), static_cast<Op>(op),
                                  root);
}

at::Tensor tensor_of(core::Bytes bytes) {
  at::Tensor t = at::empty({static_cast<int64_t>(bytes.size)}, at::kByte);
  if (bytes.size > 0) std::memcpy(t.data_ptr(), bytes.data, bytes.size);
  return t;
}

void define_operations() {
  define("dist.run", [](GroupRef g, uint8_t kind, Tensors tensors, int64_t op, int64_t root) {
    return g->communicator->run(request_of(g, kind, std::move(tensors), op, root));
  });
  define("dist.start", [](GroupRef g, uint8_t kind, Tensors tensors, int64_t op, int64_t root) {
    return std::make_shared<WorkPtr>(
        g->communicator->start(request_of(g, kind, std::move(tensors), op, root), /*eager=*/false));
  });
  define("work.done", [](WorkRef work) { return (*work)->isCompleted(); });
  define("work.wait", [](WorkRef work, bool wants_result) {
    (*work)->wait();
    return wants_result ? (*work)->result() : Tensors();
  });
  // The numbers come and go as separate values, which costs Go no allocation.
  define("dist.reduce_floats", [](GroupRef g, int64_t op, int64_t count, core::Rest<double> mine,
                                  core::Writer& out) {
    const at::Tensor t = at::empty({count}, at::kDouble);
    const std::span values(t.data_ptr<double>(), t.numel());
    for (double& value : values) value = mine.values.read<double>();
    g->communicator->run(request_of(g, static_cast<uint8_t>(Kind::kAllReduceFloats), {t}, op, 0));
    for (const double value : values) out.write(value);
  });
  define("dist.exchange_values", [](GroupRef g, uint8_t kind, int64_t root, core::Bytes encoded) {
    std::vector<std::string> all;
    for (const at::Tensor& t :
         g->communicator->run(request_of(g, kind, {tensor_of(encoded)}, 0, root))) {
      const auto* data = static_cast<const char*>(t.data_ptr());
      all.emplace_back(data, data + t.nbytes());
    }
    return all;
  });
}

const Definitions kDistFunctions{[] {
  define_store();
  define_group();
  define_operations();
}};

}  // namespace
}  // namespace gallop::dist
