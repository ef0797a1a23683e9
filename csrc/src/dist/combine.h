// The element-wise step of a shared-memory reduction.
#pragma once

#include "dist/call.h"

namespace gallop::dist {

// out = a op b. `out` may be exactly `a` or `b`.
void combine(void* out, const void* a, const void* b, size_t bytes, c10::ScalarType dtype, Op op);

}  // namespace gallop::dist
