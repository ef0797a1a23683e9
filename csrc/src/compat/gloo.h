// libtorch's gloo backend. Its header compiles only with the stand-ins in gloo_stubs.
#pragma once

#include <ATen/ops/empty.h>

#include <limits>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace gallop::compat {

using GlooBackend = c10d::ProcessGroupGloo;

// The backend cannot be aborted. But when a receive times out, gloo closes every connection of that
// context and fails whatever waits on them, which is the same thing. A receive's tag picks its
// context, so this takes the highest `contexts` tags.
inline void interrupt_gloo(c10d::Backend& gloo, int contexts) {
  std::vector<at::Tensor> scratch{at::empty({1}, at::kByte)};
  for (int context = 0; context < contexts; ++context) {
    // A connection that is closed already fails early and leaves the rest open, so try each.
    for (int peer = 0; peer < gloo.getSize(); ++peer) {
      if (peer == gloo.getRank()) continue;
      try {
        gloo.recv(scratch, peer, std::numeric_limits<int>::max() - context)
            ->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {
        // That is the aim.
      }
    }
  }
}

}  // namespace gallop::compat
