// The function table, the registry of functions behind it, and calls back into Go.
#include <torch/version.h>

#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>

#include "core/retry.h"
#include "core/runtime.h"
#include "cuda/libraries.h"

extern const char kSourceHash[];

namespace gallop::core {
namespace {

gallop_host host;

struct Defined {
  std::vector<std::string> parameters;
  Function function;
};

// Written only while the library loads. An exception then would end the process, so an error waits
// for init() to return it.
struct Registry {
  std::map<std::string, Defined> functions;
  std::string error;
};

Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

// Go asks once for each function and keeps the address.
void find(Reader& in, Writer& out) {
  const auto name = in.read<std::string>();
  const auto params = in.read<std::optional<std::vector<std::string>>>();
  if (name.find("::") == std::string::npos) {
    const auto found = registry().functions.find(name);
    TORCH_CHECK(found != registry().functions.end(), "this runtime has no such function");
    return out.write(reinterpret_cast<uintptr_t>(&found->second.function));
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
    if (function == 0) {
      find(in, out);
    } else {
      (*reinterpret_cast<Function*>(function))(in, out);
    }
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

const char* init(gallop_host go) noexcept {
  if (!registry().error.empty()) return registry().error.c_str();
  host = go;
  install_allocator();
  cuda::preload_libraries();
  return nullptr;
}

// A call into Go that has not returned yet.
struct Pending {
  const std::function<void(Reader&)>& read;
  std::optional<std::string> error = "the Go function ended without a result";
};

const Definitions kApiFunctions{[] {
  // Takes a Pending, then an error message or none, then the results. Go's handles are valid only
  // during this call, so the results are read here.
  define("callback.finish",
         [](uintptr_t address, std::optional<std::string> error, Rest<Any> results) {
           auto* pending = reinterpret_cast<Pending*>(address);
           pending->error = std::move(error);
           try {
             if (!pending->error) pending->read(results.values);
           } catch (...) {
             pending->error = "result of a Go function: " + current_error();
           }
         });
  // For the test that compares them with the calls in Go.
  define("runtime.signatures", [](Writer& out) {
    for (const auto& [name, defined] : registry().functions) {
      out.write(std::tuple(name, defined.parameters));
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

void add_function(const char* name, std::vector<std::string> parameters, Function function) {
  std::erase(parameters, "");
  Defined defined{std::move(parameters), std::move(function)};
  const bool added = registry().functions.emplace(name, std::move(defined)).second;
  if (!added) registry().error = c10::str("it defines the function \"", name, "\" twice");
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

}  // namespace gallop::core

extern "C" __attribute__((visibility("default"))) const gallop_api* gallop_get_api(
    uint32_t version) {
  using namespace gallop::core;
  static const gallop_api api{kSourceHash, init, call, release, thread_token, set_thread_token};
  return version == GALLOP_ABI_VERSION ? &api : nullptr;
}
