// What api.cpp needs from the other core files.
#pragma once

#include "binding.h"

namespace gallop {

// operators.cpp. With `params`, positional arguments go to those parameters, and a result that is
// an argument written in place comes back as none. Without, they go in the schema's order.
Function find_operator(const std::string& name,
                       const std::optional<std::vector<std::string>>& params);

// allocator.cpp
void install_allocator();
int64_t cpu_bytes() noexcept;

// cuda_libraries.cpp
void preload_cuda_libraries();

// recompute.cpp. How many tensors autograd has saved in this thread's innermost checkpointed
// region, and a way back to an earlier count. A region's two runs are matched by these positions.
size_t saved_in_region();
void forget_saved_in_region(size_t count);

// threads.cpp
uintptr_t thread_token() noexcept;
void set_thread_token(uintptr_t token) noexcept;

// Surrounds each call from Go, to keep the thread's OpenMP state in order.
class CallGuard {
 public:
  CallGuard();
  CallGuard(const CallGuard&) = delete;
  ~CallGuard();
};

}  // namespace gallop
