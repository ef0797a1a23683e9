package gpu_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
)

// These tests make the mistakes that the simulation is there to catch.

func streams(t *testing.T, device torch.Device) (main, side cuda.Stream) {
	main, err := cuda.CurrentStream(device)
	require.NoError(t, err)
	side, err = cuda.NewStream(device, cuda.NormalPriority)
	require.NoError(t, err)
	return main, side
}

func follow(t *testing.T, later, earlier cuda.Stream) {
	event, err := earlier.Record()
	require.NoError(t, err)
	require.NoError(t, later.Wait(event))
}

func TestSimulatedMissingWaitGivesAWrongValue(t *testing.T) {
	device := gpu.NeedSimulated(t, 1)
	gpu.HoldStreams(t)
	main, side := streams(t, device)
	var x *torch.Tensor
	require.NoError(t, cuda.WithStream(side, func() { x = torch.Ones([]int{4}, device) }))
	assert.True(t, math.IsNaN(x.Sum().Item()))
	follow(t, main, side)
	assert.Equal(t, 4.0, x.Sum().Item())
}

func TestSimulatedMissingRetainGivesAWrongValue(t *testing.T) {
	device := gpu.NeedSimulated(t, 1)
	gpu.HoldStreams(t)
	main, side := streams(t, device)
	for _, retain := range []bool{false, true} {
		x := torch.Ones([]int{4}, device)
		follow(t, side, main)
		var sum *torch.Tensor
		require.NoError(t, cuda.WithStream(side, func() { sum = x.Sum() }))
		if retain {
			require.NoError(t, side.Retain(x))
		}
		x.Free()
		require.NoError(t, main.Synchronize())
		follow(t, main, side)
		assert.Equal(t, retain, sum.Item() == 4)
	}
}

func TestSimulatedCopiesOfPinnedMemoryRunLater(t *testing.T) {
	device := gpu.NeedSimulated(t, 1)
	gpu.HoldStreams(t)
	nonBlocking := torch.Arg("non_blocking", true)
	host := torch.Ones([]int{4}).PinMemory()
	moved := host.To(device, nonBlocking)
	host.FillScalarInPlace(2)
	assert.Equal(t, 8.0, moved.Sum().Item())

	host.CopyInPlace(moved.AddScalar(1), nonBlocking)
	assert.Equal(t, 8.0, host.Sum().Item())
	require.NoError(t, cuda.Synchronize(device))
	assert.Equal(t, 12.0, host.Sum().Item())
}

func TestSimulatedMixedDevicesAreRefused(t *testing.T) {
	gpu.NeedSimulated(t, 2)
	x := torch.Ones([]int{2}, torch.CUDA(0))
	for _, other := range []torch.Device{torch.CPU, torch.CUDA(1)} {
		assert.ErrorContains(t, torch.Try(func() { x.Add(torch.Ones([]int{2}, other)) }), "on the same device")
	}
	assert.Equal(t, 6.0, x.Add(torch.FromScalar[float32](2)).Sum().Item(), "a CPU scalar is a number")
	assert.ErrorContains(t, torch.Try(func() { x.UniformInPlace(0, 1, torch.NewGenerator(torch.CPU, 1)) }), "device type for generator")
}

func TestSimulatedHostWaitsAreCounted(t *testing.T) {
	device := gpu.NeedSimulated(t, 1)
	x, host := torch.Ones([]int{4}, device), torch.Ones([]int{4})
	for name, c := range map[string]struct {
		waits int
		call  func()
	}{
		"arithmetic":           {0, func() { x.Mul(x).Sum().Sqrt() }},
		"an asynchronous copy": {0, func() { host.PinMemory().To(device, torch.Arg("non_blocking", true)) }},
		"Item":                 {1, func() { x.Sum().Item() }},
		"a copy to the host":   {1, func() { x.To(torch.CPU) }},
		"a copy from it":       {1, func() { host.To(device) }},
		"a mask":               {1, func() { x.MaskedSelect(x.GtScalar(0)) }},
	} {
		count, _ := gpu.HostWaits(c.call)
		assert.Equal(t, c.waits, count, name)
	}
}

func TestSimulatedMemoryHasALimit(t *testing.T) {
	device := gpu.NeedSimulated(t, 1)
	gpu.LimitMemory(t, 1<<20)
	assert.ErrorContains(t, torch.Try(func() { torch.Empty([]int{1 << 20}, device) }), "CUDA out of memory")
}

func TestSimulatedBadIndexFailsLaterAndForGood(t *testing.T) {
	device := gpu.NeedSimulated(t, 1)
	ranks.Run(t, 1, func(t *testing.T) {
		x := torch.Ones([]int{4}, device)
		x.IndexSelect(0, torch.Full([]int{1}, 9, torch.Int64, device))
		for range 2 {
			assert.ErrorContains(t, cuda.Synchronize(device), "device-side assert")
		}
	})
}

func TestSimulatedNCCLReturnsBeforeItRuns(t *testing.T) {
	gpu.NeedSimulated(t, 2)
	ranks.Run(t, 2, func(t *testing.T) {
		device := torch.CUDA(ranks.Rank())
		g, err := dist.Init(t.Context(), dist.Config{Device: device})
		require.NoError(t, err)
		defer g.Close()
		t.Run("held", func(t *testing.T) {
			gpu.HoldStreams(t)
			x := torch.Ones([]int{4}, device)
			work := g.AllReduceAsync(t.Context(), x, dist.Sum)
			assert.Equal(t, 4.0, x.Sum().Item(), "without the wait")
			_, err = work.Wait(t.Context())
			require.NoError(t, err)
			assert.Equal(t, 8.0, x.Sum().Item())
		})
	})
}

// With checks off, nothing stands between a mistake and the backend.
func TestSimulatedNCCLRefusesASharedGPUAndHangsOnAMismatch(t *testing.T) {
	gpu.NeedSimulated(t, 2)
	unchecked := dist.Config{Backend: dist.NCCL, NoChecks: true, Device: torch.CUDA(0), Timeout: 4 * time.Second}
	ranks.Run(t, 2, func(t *testing.T) {
		_, err := dist.Init(t.Context(), unchecked)
		assert.ErrorContains(t, err, "Duplicate GPU")
	})
	ranks.Run(t, 2, func(t *testing.T) {
		unchecked.Device = torch.CUDA(ranks.Rank())
		g, err := dist.Init(t.Context(), unchecked)
		require.NoError(t, err)
		defer g.Close()
		require.NoError(t, g.AllReduce(t.Context(), torch.Ones([]int{1 + g.Rank()}, g.Device()), dist.Sum))
		assert.ErrorIs(t, g.Synchronize(t.Context()), dist.ErrTimeout)
	})
}
