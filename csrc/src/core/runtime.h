// What api.cpp needs from the other core files.
#pragma once

#include "core/binding.h"

namespace gallop::core {

// operators.cpp. With `params`, positional arguments go to those parameters, and a result that is
// an argument written in place comes back as none. Without, they go in the schema's order.
Function find_operator(const std::string& name,
                       const std::optional<std::vector<std::string>>& params);

// allocator.cpp
void install_allocator();
int64_t cpu_bytes() noexcept;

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

}  // namespace gallop::core
