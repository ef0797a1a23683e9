// What differs between the supported versions of libtorch.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace gallop::compat {

// BACKEND_DEFAULT, which 2.16 calls TIMING.
constexpr c10::EventFlag kTimedEvent{1};

// Takes the 11 arguments of c10d::Reducer's constructor in 2.10. Later versions also want a list of
// bucket sizes, where an empty one means "use the two limits".
template <class Reducer, class... Args>
std::unique_ptr<Reducer> makeReducer(Args&&... args) {
  if constexpr (std::is_constructible_v<Reducer, Args...>) {
    return std::make_unique<Reducer>(std::forward<Args>(args)...);
  } else {
    return std::make_unique<Reducer>(std::forward<Args>(args)..., std::vector<int64_t>());
  }
}

}  // namespace gallop::compat
