// What an operator that is tried again must undo inside a checkpointed region.
#pragma once

#include <cstddef>

namespace gallop::autograd {

// How many tensors autograd has saved in this thread's innermost region, and a way back to an
// earlier count. A region's two runs are matched by these positions.
size_t saved_in_region();
void forget_saved_in_region(size_t count);

}  // namespace gallop::autograd
