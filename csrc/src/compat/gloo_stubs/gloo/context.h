// ProcessGroupGloo.hpp includes five gloo headers that libtorch builds do not ship. It holds gloo's
// classes by pointer only, so these declarations are enough to compile it. Never instantiate them.
#pragma once

#include <chrono>

namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

}  // namespace gloo
