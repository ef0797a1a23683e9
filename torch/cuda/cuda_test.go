package cuda

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
)

func TestChoose(t *testing.T) {
	for _, c := range []struct {
		localRank, gpus int
		mps             bool
		want            torch.Device
		err             string
	}{
		{localRank: 3, want: torch.CPU},
		{mps: true, want: torch.MPS},
		{localRank: 2, gpus: 4, mps: true, want: torch.CUDA(2)},
		{localRank: 2, gpus: 1, want: torch.CUDA(0)},
		{localRank: 4, gpus: 4, err: "local rank 4 has no GPU"},
		{localRank: -1, gpus: 4, err: "negative"},
	} {
		got, err := choose(c.localRank, c.gpus, c.mps)
		if c.err != "" {
			assert.ErrorContains(t, err, c.err)
		} else if assert.NoError(t, err) {
			assert.Equal(t, c.want, got)
		}
	}
}

func errorOf(_ any, err error) error { return err }

func TestAMissingDeviceIsAnError(t *testing.T) {
	missing, want := torch.CUDA(DeviceCount()), "there is no cuda"
	if DeviceCount() == 0 {
		want = "gallop setup --cuda|no GPU was found"
		assert.Regexp(t, want, EmptyCache())
		assert.Regexp(t, want, errorOf(CurrentDevice()))
	}
	for device, want := range map[torch.Device]string{missing: want, torch.CPU: "cpu is not a CUDA device"} {
		for _, err := range []error{
			WithDevice(device, func() { t.Error("the function ran") }),
			Synchronize(device), ResetPeaks(device), errorOf(Memory(device)),
			errorOf(NewStream(device, HighPriority)), errorOf(CurrentStream(device)),
		} {
			assert.Regexp(t, want, err)
		}
	}
}

func TestZeroValuesAreErrors(t *testing.T) {
	var s Stream
	var e Event
	for i, err := range []error{
		WithStream(s, func() { t.Error("the function ran") }), s.Synchronize(), s.Wait(e), s.Retain(nil),
		errorOf(s.Done()), errorOf(s.Record()), e.Synchronize(), errorOf(e.Done()), errorOf(e.Since(e)),
	} {
		assert.Error(t, err, i)
	}
}

// must returns a function that checks err and gives v.
func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return v
	}
}

func lastGPU(t *testing.T) torch.Device {
	if DeviceCount() == 0 {
		t.Skip("needs a GPU")
	}
	return torch.CUDA(DeviceCount() - 1)
}

func TestGPUDeviceIsRestoredAfterAPanic(t *testing.T) {
	gpu := lastGPU(t)
	require.NoError(t, WithDevice(torch.CUDA(0), func() {
		assert.PanicsWithValue(t, "body", func() {
			_ = WithDevice(gpu, func() {
				assert.Equal(t, gpu, must(CurrentDevice())(t))
				panic("body")
			})
		})
		assert.Equal(t, torch.CUDA(0), must(CurrentDevice())(t))
	}))
}

func TestGPUStreamsAreOrderedByEvents(t *testing.T) {
	gpu := lastGPU(t)
	side := must(NewStream(gpu, HighPriority))(t)
	start := must(side.Record())(t)
	var x *torch.Tensor
	require.NoError(t, WithStream(side, func() {
		x = torch.Ones([]int{2048, 2048}, gpu)
		for range 20 {
			x = x.Mm(x).DivScalar(2048)
		}
	}))
	end := must(side.Record())(t)

	main := must(CurrentStream(gpu))(t)
	require.NoError(t, main.Wait(end))
	require.NoError(t, main.Retain(x))
	assert.Equal(t, 1.0, x.Mean().Item())
	assert.True(t, must(end.Done())(t))
	assert.Positive(t, must(end.Since(start))(t))
	require.NoError(t, side.Synchronize())
	assert.True(t, must(side.Done())(t))
}

func TestGPUMemoryStatistics(t *testing.T) {
	gpu := lastGPU(t)
	const size = 256 << 20
	require.NoError(t, ResetPeaks(gpu))
	x := torch.Empty([]int{size}, torch.Uint8, gpu)
	during := must(Memory(gpu))(t)
	assert.GreaterOrEqual(t, during.Allocated, int64(size))
	assert.Less(t, during.Free, during.Total)

	x.Free()
	require.NoError(t, Synchronize(gpu))
	require.NoError(t, EmptyCache())
	after := must(Memory(gpu))(t)
	assert.LessOrEqual(t, after.Allocated, during.Allocated-size)
	assert.Less(t, after.Reserved, during.Reserved)
	assert.GreaterOrEqual(t, after.PeakAllocated, during.Allocated)
}
