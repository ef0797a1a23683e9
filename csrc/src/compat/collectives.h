// The collectives on one flat buffer, which c10d::Backend offers under private names.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace gallop::compat {

inline auto all_gather_into(c10d::Backend& backend, at::Tensor whole, at::Tensor part) {
  return backend._allgather_base(whole, part);
}

inline auto reduce_scatter(c10d::Backend& backend, at::Tensor part, at::Tensor whole,
                           const c10d::ReduceScatterOptions& options) {
  return backend._reduce_scatter_base(part, whole, options);
}

}  // namespace gallop::compat
