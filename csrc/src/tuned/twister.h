// The Mersenne Twister's step, for a whole state at once.
#pragma once

#include <cstdint>

namespace gallop::tuned {

// Replaces a state by its successor.
void twist(uint32_t* state);

}  // namespace gallop::tuned
