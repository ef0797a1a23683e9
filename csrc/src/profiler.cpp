// libtorch's profiler, Kineto.
#include <ATen/Context.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include "binding.h"

namespace gallop {
namespace {

namespace profiler = torch::autograd::profiler;
using torch::profiler::impl::ActivityType;
using torch::profiler::impl::ProfilerConfig;
using torch::profiler::impl::ProfilerState;

const Definitions kProfilerFunctions{[] {
  define("profiler.start", [] {
    const ProfilerConfig config(ProfilerState::KINETO, /*report_input_shapes=*/true);
    std::set<ActivityType> activities{ActivityType::CPU};
    if (at::globalContext().hasCUDA()) activities.insert(ActivityType::CUDA);
    profiler::prepareProfiler(config, activities);
    profiler::enableProfiler(config, activities);
  });
  define("profiler.stop", [](const std::string& path) { profiler::disableProfiler()->save(path); });
  define("profiler.annotate", [](const std::string& name) {
    auto span = std::make_shared<at::RecordFunction>(at::RecordScope::USER_SCOPE);
    if (span->isActive()) span->before(name);
    return span;
  });
}};

}  // namespace
}  // namespace gallop
