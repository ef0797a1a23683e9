package torch_test

import (
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
	"github.com/gallop-ml/gallop/torch/cuda"
)

const mebibyte = 1 << 20

func gpuMemory(t *testing.T, device torch.Device) cuda.MemoryStats {
	stats, err := cuda.Memory(device)
	require.NoError(t, err)
	return stats
}

func TestGPUCheckpointReplaysDropoutWhenItsInputIsOnTheCPU(t *testing.T) {
	device := gpu.Need(t, 1)
	block := func(x *torch.Tensor) *torch.Tensor { return aten.Dropout(x.To(device), 0.5, true).Square() }
	gradient := func(forward func(*torch.Tensor) *torch.Tensor) (grad, nextDraw *torch.Tensor) {
		torch.ManualSeed(1)
		x := torch.Ones([]int{256}).SetRequiresGrad(true)
		forward(x).Sum().Backward()
		return x.Grad(), torch.Rand([]int{4}, device)
	}
	want, wantDraw := gradient(block)
	got, gotDraw := gradient(func(x *torch.Tensor) *torch.Tensor { return torch.Checkpoint(block, x) })
	oracle.Equal(t, want, got)
	oracle.Equal(t, wantDraw, gotDraw)
}

func TestGPUSelectiveCheckpointKeepsProducts(t *testing.T) {
	device := gpu.Need(t, 1)
	x, shift := torch.Randn([]int{8, 8}, device).SetRequiresGrad(true), torch.Zeros([]int{8}, device).SetRequiresGrad(true)
	runs := 0
	y := torch.SelectiveCheckpoint(func(x *torch.Tensor) *torch.Tensor {
		runs++ // which would change a product that was computed again
		return x.MulScalar(runs).MatMul(x).Add(shift).Sin()
	}, x)
	y.Sum().Backward()
	assert.Equal(t, 2, runs)
	oracle.Close(t, x.MatMul(x).Cos().Sum(torch.Dim(0)), shift.Grad(), 1e-5)
}

func TestGPUDeadTensorsHaveABudgetOfTheirOwn(t *testing.T) {
	device := gpu.Need(t, 1)
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	dataset := torch.Empty([]int{2048 * mebibyte}, torch.Uint8) // its pages are never touched
	defer dataset.Free()
	native.Collect()
	before := gpuMemory(t, device).Allocated
	require.NoError(t, cuda.ResetPeaks(device))
	for range 100 {
		torch.Empty([]int{8 * mebibyte}, torch.Uint8, device)
	}
	peak := gpuMemory(t, device).PeakAllocated - before
	t.Logf("peak: %d MiB", peak/mebibyte)
	assert.LessOrEqual(t, peak, int64(40*mebibyte))
}

// litter leaves a dead tensor that no budget knows to be dead, as a dropped model is.
func litter(device torch.Device, bytes int) {
	x := torch.Empty([]int{bytes}, torch.Uint8, device)
	native.Collect()
	runtime.KeepAlive(x)
}

func TestSimulatedOperatorThatRunsOutOfMemoryIsTriedAgain(t *testing.T) {
	device := gpu.NeedSimulated(t, 1)
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	const size = 64 << 10
	block := func(x *torch.Tensor) *torch.Tensor { return aten.Dropout(x.Sin().Mul(x), 0.5, true).Exp() }
	train := func() (outputAndGradient *torch.Tensor) {
		return torch.Tidy(func() *torch.Tensor {
			torch.ManualSeed(1)
			x := torch.Rand([]int{size / 4}, device).SetRequiresGrad(true)
			y := torch.Checkpoint(block, x)
			y.Sum().Backward()
			return torch.Stack([]*torch.Tensor{y.Detach(), x.Grad()}, 0).To(torch.CPU)
		})
	}
	want := train()

	// Each amount of room ends at another allocation of the forward pass, some of them in the middle of
	// an operator that has saved tensors or drawn its mask.
	for room := size / 2; room < 5*size; room += size / 4 {
		native.Collect()
		used := int(gpuMemory(t, device).Allocated)
		gpu.LimitMemory(t, used+8*mebibyte)
		litter(device, 8*mebibyte-room)
		oracle.Equal(t, want, train(), "with room for %d bytes", room)
	}
}

func TestSimulatedScopeGivesUpItsDeadWhenMemoryRunsOut(t *testing.T) {
	device := gpu.NeedSimulated(t, 1)
	native.Collect()
	gpu.LimitMemory(t, int(gpuMemory(t, device).Allocated)+32*mebibyte)
	torch.Scope(func() {
		x := torch.Zeros([]int{mebibyte / 4}, device)
		for range 200 {
			x = x.AddScalar(1)
		}
		assert.InDelta(t, 200, x.Max().Item(), 0)
	})
}

func TestSimulatedBudgetStretchesBesideALargeHeap(t *testing.T) {
	defer native.Collect() // so that later tests find the heap small again
	device := gpu.NeedSimulated(t, 1)
	pointers := make([]*int, 128*mebibyte/8)
	collectionsWith := func(room int) uint64 {
		native.Collect()
		gpu.LimitMemory(t, int(gpuMemory(t, device).Allocated)+room)
		before := forcedCollections()
		for range 30 {
			torch.Empty([]int{8 * mebibyte}, torch.Uint8, device)
		}
		return forcedCollections() - before
	}
	assert.GreaterOrEqual(t, collectionsWith(100*mebibyte), uint64(9))
	assert.LessOrEqual(t, collectionsWith(4096*mebibyte), uint64(1))
	runtime.KeepAlive(pointers)
}

func TestSimulatedOutOfMemoryIsAnErrorThatFreesTheDead(t *testing.T) {
	device := gpu.NeedSimulated(t, 1)
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	x := torch.Ones([]int{mebibyte / 4}, device).SetRequiresGrad(true)
	loss := x.Sin().Sum()
	native.Collect()
	gpu.LimitMemory(t, int(gpuMemory(t, device).Allocated)+8*mebibyte)
	assert.ErrorContains(t, torch.Try(func() { torch.Empty([]int{9 * mebibyte}, torch.Uint8, device) }), "out of memory")

	litter(device, 8*mebibyte-1024)
	assert.ErrorContains(t, torch.Try(func() { loss.Backward() }), "out of memory", "a backward pass cannot be repeated")
	assert.Less(t, gpuMemory(t, device).Allocated, int64(4*mebibyte))
}
