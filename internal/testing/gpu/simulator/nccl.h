// A backend that keeps the rules of ProcessGroupNCCL:
//
// - It takes only contiguous CUDA tensors, and no two ranks may share a GPU.
// - A call returns at once, and runs on a stream of its own. Waiting for it blocks a stream.
// - Calls that differ between ranks, or whose peer has gone, never end until the backend is
// aborted.
//   They then end with their work undone, and the kernels behind them run.
// - An error shows only after the call has returned. The watchdog then sleeps for as long, and ends
//   the process in the same cases, as the TORCH_NCCL_* variables tell PyTorch's to.
// - Shutting down waits for every other rank to do so.
#pragma once

#include <cstdint>

namespace simulator {

enum class NcclFault {
  // From this call on, the rank sends but receives nothing, and only it is told of an error.
  kError,
  // The call never ends, and nobody is told.
  kStall,
};

// Lets this process make `healthy` more calls, and breaks the next.
void breakNccl(int64_t healthy, NcclFault fault);

}  // namespace simulator
