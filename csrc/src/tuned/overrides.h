// Tuned kernels stand in for some of libtorch's CPU kernels. Each handles the cases that it is
// faster on, chosen from the CPU's features and the shapes, and calls the stock kernel for the
// rest.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace gallop::tuned {

// False under GALLOP_KERNELS=pytorch.
bool enabled();

// Replaces CPU kernels of aten's operators when the library is loaded.
struct Overrides {
  explicit Overrides(void (*replace)(torch::Library& aten));
};

// Whether a kernel may walk the tensor's memory as an array of floats.
inline bool is_float_array(const at::Tensor& t) {
  return t.is_cpu() && t.scalar_type() == at::kFloat && t.layout() == at::kStrided &&
         t.is_contiguous();
}

}  // namespace gallop::tuned
