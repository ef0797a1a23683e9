// Lets Go call an operator again after it ran out of memory, which dead tensors may have held.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <stdexcept>

namespace gallop::core {

// An operator ran out of memory, and all is as it was before the call.
struct Retryable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What an operator may have changed by the time it fails, apart from its arguments.
class Rewind {
 public:
  // `random` says that the operator draws random numbers.
  Rewind(bool random, const torch::jit::Stack& arguments);
  // Undoes those changes, or returns false if it cannot.
  bool operator()();

 private:
  const bool random_;
  const size_t saved_;
  std::optional<at::Generator> generator_;
  uint64_t offset_ = 0;
};

}  // namespace gallop::core
