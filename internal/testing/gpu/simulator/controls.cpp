// The operators by which tests look at the simulation and change it. Package gpu wraps them.
#include <torch/library.h>

#include "memory.h"
#include "nccl.h"
#include "streams.h"

namespace simulator {

TORCH_LIBRARY(simulator, m) {
  m.def("host_waits() -> (int, str)", [] {
    const HostWaits waits = hostWaits();
    return std::tuple(waits.count, waits.last);
  });
  m.def("started_devices() -> int[]", [] { return startedDevices(); });
  m.def("exchange_latency(int milliseconds) -> int", [](int64_t milliseconds) -> int64_t {
    return exchangeLatency(std::chrono::milliseconds(milliseconds)).count();
  });
  m.def("exchange_memory_limit(int bytes) -> int",
        [](int64_t bytes) { return exchangeMemoryLimit(bytes); });
  m.def("break_nccl(int healthy, bool stall) -> ()", [](int64_t healthy, bool stall) {
    breakNccl(healthy, stall ? NcclFault::kStall : NcclFault::kError);
  });
}

}  // namespace simulator
