// libtorch's profiler, Kineto.
#include "compat/profiler.h"

#include <ATen/record_function.h>

#include "core/binding.h"

namespace gallop::core {
namespace {

const Definitions kProfilerFunctions{[] {
  define("profiler.start", compat::start_profiler);
  define("profiler.stop", compat::stop_profiler);
  define("profiler.annotate", [](const std::string& name) {
    auto span = std::make_shared<at::RecordFunction>(at::RecordScope::USER_SCOPE);
    if (span->isActive()) span->before(name);
    return span;
  });
}};

}  // namespace
}  // namespace gallop::core
