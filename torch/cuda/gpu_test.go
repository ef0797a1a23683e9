package cuda_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
)

// must returns a function that checks err and gives v.
func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return v
	}
}

func TestGPUDeviceIsRestoredAfterAPanic(t *testing.T) {
	device := gpu.Need(t, 1)
	require.NoError(t, cuda.WithDevice(torch.CUDA(0), func() {
		assert.PanicsWithValue(t, "body", func() {
			_ = cuda.WithDevice(device, func() {
				assert.Equal(t, device, must(cuda.CurrentDevice())(t))
				panic("body")
			})
		})
		assert.Equal(t, torch.CUDA(0), must(cuda.CurrentDevice())(t))
	}))
}

func TestGPUStreamsAreOrderedByEvents(t *testing.T) {
	device := gpu.Need(t, 1)
	side := must(cuda.NewStream(device, cuda.HighPriority))(t)
	start := must(side.Record())(t)
	var x *torch.Tensor
	require.NoError(t, cuda.WithStream(side, func() {
		x = torch.Ones([]int{2048, 2048}, device)
		for range 20 {
			x = x.Mm(x).DivScalar(2048)
		}
	}))
	end := must(side.Record())(t)

	main := must(cuda.CurrentStream(device))(t)
	require.NoError(t, main.Wait(end))
	require.NoError(t, main.Retain(x))
	assert.Equal(t, 1.0, x.Mean().Item())
	assert.True(t, must(end.Done())(t))
	assert.Positive(t, must(end.Since(start))(t))
	require.NoError(t, side.Synchronize())
	assert.True(t, must(side.Done())(t))
}

func TestGPUMemoryStatistics(t *testing.T) {
	device := gpu.Need(t, 1)
	const size = 256 << 20
	require.NoError(t, cuda.ResetPeaks(device))
	x := torch.Empty([]int{size}, torch.Uint8, device)
	during := must(cuda.Memory(device))(t)
	assert.GreaterOrEqual(t, during.Allocated, int64(size))
	assert.Less(t, during.Free, during.Total)

	x.Free()
	require.NoError(t, cuda.Synchronize(device))
	require.NoError(t, cuda.EmptyCache())
	after := must(cuda.Memory(device))(t)
	assert.LessOrEqual(t, after.Allocated, during.Allocated-size)
	assert.Less(t, after.Reserved, during.Reserved)
	assert.GreaterOrEqual(t, after.PeakAllocated, during.Allocated)
}
