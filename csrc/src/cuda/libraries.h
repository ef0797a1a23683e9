#pragma once

namespace gallop::cuda {

// Loads the CUDA libraries that cuDNN opens by name. It does nothing on a CPU build.
void preload_libraries();

}  // namespace gallop::cuda
