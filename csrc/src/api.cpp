// The function table, the registry of functions behind it, and calls back into Go.
#include <torch/version.h>

#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>
#include <unordered_map>

#include "retry.h"
#include "runtime.h"

extern const char kSourceHash[];

namespace gallop {
namespace {

gallop_host host;

// Written only while the library loads.
std::unordered_map<std::string, Function>& defined() {
  static auto* functions = new std::unordered_map<std::string, Function>;
  return *functions;
}

// Go asks once for each function and keeps the address.
void find(Reader& in, Writer& out) {
  const auto name = in.read<std::string>();
  const auto params = in.read<std::optional<std::vector<std::string>>>();
  if (name.find("::") == std::string::npos) {
    const auto found = defined().find(name);
    TORCH_CHECK(found != defined().end(), "this runtime has no such function");
    return out.write(reinterpret_cast<uintptr_t>(&found->second));
  }
  static std::mutex mutex;
  static auto* operators = new std::list<Function>;
  Function function = find_operator(name, params);
  const std::lock_guard lock(mutex);
  out.write(reinterpret_cast<uintptr_t>(&operators->emplace_back(std::move(function))));
}

std::string current_error() {
  try {
    throw;
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "unknown C++ exception";
  }
}

gallop_status current_status() {
  try {
    throw;
  } catch (const Retryable&) {
    return GALLOP_OUT_OF_MEMORY_UNDONE;
  } catch (const c10::OutOfMemoryError&) {
    return GALLOP_OUT_OF_MEMORY;
  } catch (...) {
    return GALLOP_FAILED;
  }
}

void fill(gallop_reply* reply, Writer& out) {
  const auto& words = out.hand_over();
  void* target = reply->words;
  reply->overflow = 0;
  reply->length = words.size();
  if (words.size() > GALLOP_REPLY_WORDS) {
    target = std::malloc(words.size() * sizeof(uint64_t));
    reply->overflow = reinterpret_cast<uintptr_t>(target);
    if (target == nullptr) reply->length = 0;  // Go reports the missing results
  }
  if (reply->length > 0) std::memcpy(target, words.data(), words.size() * sizeof(uint64_t));
  reply->thread_token = thread_token();
  reply->cpu_bytes = cpu_bytes();
}

// A call that fails early has not taken all its callbacks, and Go waits to hear of each.
void drain(Reader& in) {
  while (!in.done()) {
    switch (const gallop_tag tag = in.peek()) {
      case GALLOP_CALLBACK:
        in.read<Callback>();
        break;
      case GALLOP_STRING:
        in.read_string();
        break;
      case GALLOP_INT:
      case GALLOP_FLOAT:
      case GALLOP_COMPLEX:
        in.read<at::Scalar>();
        break;
      case GALLOP_TENSOR:
        in.read<at::Tensor>();
        break;
      case GALLOP_OBJECT:
        in.read_object();
        break;
      default:
        in.take(tag);
    }
  }
}

int call(uintptr_t function, const uint64_t* args, size_t length, void* data, size_t size,
         gallop_reply* reply) noexcept {
  Writer out;
  gallop_status status = GALLOP_OK;
  Reader in(args, length, {data, size});
  try {
    const CallGuard guard;
    function == 0 ? find(in, out) : (*reinterpret_cast<Function*>(function))(in, out);
  } catch (...) {
    drain(in);
    out.clear();
    out.write(current_error());
    status = current_status();
  }
  fill(reply, out);
  return status;
}

void release(const uintptr_t* handles, size_t count) noexcept {
  for (size_t i = 0; i < count; ++i) release_handle(handles[i]);
}

void init(gallop_host go) noexcept {
  host = go;
  install_allocator();
  preload_cuda_libraries();
}

// A call into Go that has not returned yet.
struct Pending {
  const std::function<void(Reader&)>& read;
  std::optional<std::string> error = "the Go function ended without a result";
};

const Definitions kApiFunctions{[] {
  // Takes a Pending, then an error message or none, then the results. Go's handles are valid only
  // during this call, so the results are read here.
  define_raw("callback.finish", [](Reader& in, Writer&) {
    auto* pending = reinterpret_cast<Pending*>(in.read<uintptr_t>());
    pending->error = in.read<std::optional<std::string>>();
    try {
      if (!pending->error) pending->read(in);
    } catch (...) {
      pending->error = "result of a Go function: " + current_error();
    }
  });
  define("runtime.info", [] {
#ifdef GALLOP_CUDA
    return std::tuple(TORCH_VERSION, true);
#else
    return std::tuple(TORCH_VERSION, false);
#endif
  });
}};

}  // namespace

void define_raw(const char* name, Function function) {
  defined().emplace(name, std::move(function));
}

Callback::Callback(uintptr_t id)
    : id_(new uintptr_t(id), [](const uintptr_t* kept) {
        host.forget(*kept);
        delete kept;
      }) {}

void Callback::invoke(Writer& args, const std::function<void(Reader&)>& read) const {
  Pending pending{read};
  auto& words = args.hand_over();
  host.invoke(*id_, reinterpret_cast<uintptr_t>(&pending), words.data(), words.size());
  if (pending.error) throw std::runtime_error(*pending.error);
}

}  // namespace gallop

extern "C" __attribute__((visibility("default"))) const gallop_api* gallop_get_api(
    uint32_t version) {
  static const gallop_api api{kSourceHash,     gallop::init,         gallop::call,
                              gallop::release, gallop::thread_token, gallop::set_thread_token};
  return version == GALLOP_ABI_VERSION ? &api : nullptr;
}
