// Kineto, by the calls that torch.profiler makes. libtorch has no public C++ interface to it.
#pragma once

#include <ATen/Context.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <set>
#include <string>

namespace gallop::compat {

inline void start_profiler() {
  using torch::profiler::impl::ActivityType;
  const torch::profiler::impl::ProfilerConfig config(torch::profiler::impl::ProfilerState::KINETO,
                                                     /*report_input_shapes=*/true);
  std::set<ActivityType> activities{ActivityType::CPU};
  if (at::globalContext().hasCUDA()) activities.insert(ActivityType::CUDA);
  torch::autograd::profiler::prepareProfiler(config, activities);
  torch::autograd::profiler::enableProfiler(config, activities);
}

// Writes a Chrome trace to `path`.
inline void stop_profiler(const std::string& path) {
  torch::autograd::profiler::disableProfiler()->save(path);
}

}  // namespace gallop::compat
