// Package gpu gives tests their GPUs, real or simulated, and the controls of the simulation.
//
// scripts/test-gpu runs the tests whose names start with TestGPU, which need no more than any GPU
// gives, and on the simulator also those that start with TestSimulated. The folder simulator has its
// source.
package gpu

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
)

// expected is "real" or "simulated" under scripts/test-gpu, where a test must not skip for lack of them.
var expected = os.Getenv("GALLOP_TEST_GPU")

// Need skips the test on a machine with fewer GPUs than this, and returns the last one.
func Need(t *testing.T, count int) torch.Device {
	t.Helper()
	found := cuda.DeviceCount()
	if expected != "" {
		require.Positive(t, found, "this runtime sees no GPU")
	}
	if found < count {
		require.NotEqual(t, "simulated", expected, "the test needs %d GPUs", count)
		t.Skipf("needs %d GPUs, and this machine has %d", count, found)
	}
	return torch.CUDA(found - 1)
}

// NeedSimulated is [Need] for a test that uses the controls below.
func NeedSimulated(t *testing.T, count int) torch.Device {
	t.Helper()
	device := Need(t, count)
	if !Simulated() {
		require.NotEqual(t, "simulated", expected, "this runtime's GPUs are real")
		t.Skip("needs the simulated GPUs of scripts/test-gpu --simulated")
	}
	return device
}

// Simulated reports whether the runtime's GPUs are the simulator's.
func Simulated() bool { return torch.Try(func() { torch.Call("simulator::host_waits") }) == nil }

// HostWaits returns how often any thread waited for a GPU while f ran, and what for the last time.
func HostWaits(f func()) (count int, last string) {
	before := torch.Call("simulator::host_waits")
	f()
	after := torch.Call("simulator::host_waits")
	return after[0].(int) - before[0].(int), after[1].(string)
}

// RequireNoHostWait fails the test if f waits for a GPU.
func RequireNoHostWait(t *testing.T, f func()) {
	t.Helper()
	count, last := HostWaits(f)
	require.Zero(t, count, "the host waited for the GPU, last in %s", last)
}

// Started returns the GPUs on which real CUDA would have made a context for this process by now.
func Started() (devices []torch.Device) {
	for _, index := range torch.Call("simulator::started_devices")[0].([]any) {
		devices = append(devices, torch.CUDA(index.(int)))
	}
	return devices
}

// HoldStreams keeps every stream, until the test ends, from running work that nothing waits for.
func HoldStreams(t *testing.T) {
	exchange(t, "simulator::exchange_latency", int(time.Hour.Milliseconds()))
}

// LimitMemory gives each GPU this many bytes until the test ends.
func LimitMemory(t *testing.T, bytes int) { exchange(t, "simulator::exchange_memory_limit", bytes) }

func exchange(t *testing.T, setting string, value int) {
	before := torch.Call(setting, value)[0]
	t.Cleanup(func() { torch.Call(setting, before) })
}

// FailNCCL breaks this rank's NCCL after so many more calls. From then on it still sends, so that
// the other ranks notice nothing, but receives nothing, and has an error to report.
func FailNCCL(after int) { torch.Call("simulator::break_nccl", after, false) }

// StallNCCL makes this rank's call after so many more never end.
func StallNCCL(after int) { torch.Call("simulator::break_nccl", after, true) }
