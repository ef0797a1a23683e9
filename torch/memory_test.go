package torch_test

import (
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/torch"
)

const floatsPerMiB = 1 << 18

func TestALoopThatIgnoresMemoryIsBounded(t *testing.T) {
	for name, step := range map[string]func(x *torch.Tensor){
		"temporaries": func(x *torch.Tensor) { x.AddScalar(1) },
		"kept":        func(x *torch.Tensor) { torch.Scope(func() { x.AddScalar(1).Keep() }) },
		"tidy":        func(x *torch.Tensor) { torch.Tidy(func() *torch.Tensor { return x.AddScalar(1) }) },
		"in_a_graph":  func(x *torch.Tensor) { torch.Tidy(func() *torch.Tensor { return x.ReLU().Sum() }) },
	} {
		t.Run(name, func(t *testing.T) {
			if !inChild(t, "GOGC=off") {
				return
			}
			x := leaf(4 * floatsPerMiB)
			var goroutines sync.WaitGroup
			for range 2 {
				goroutines.Go(func() {
					for range 500 {
						step(x)
					}
				})
			}
			goroutines.Wait()
			t.Logf("peak: %d MiB", peakMiB(t))
			assert.Less(t, peakMiB(t), 512)
		})
	}
}

func TestScopedStepsAreFlatWithoutTheCollector(t *testing.T) {
	if !inChild(t, "GOGC=off") {
		return
	}
	x := torch.Ones([]int{floatsPerMiB})
	handles := torch.LiveTensors()
	bytes := torch.LiveBytes()
	warm := 0
	for step := range 500 {
		torch.Scope(func() {
			for range 10 {
				x.Neg()
			}
		})
		if step == 10 {
			warm = residentMiB(t)
		}
		assert.Equal(t, []any{handles, bytes}, []any{torch.LiveTensors(), torch.LiveBytes()})
	}
	assert.Less(t, residentMiB(t)-warm, 50)
}

func TestVaryingShapesDoNotPileUpInTheAllocator(t *testing.T) {
	if !inChild(t) {
		return
	}
	torch.Ones(nil)
	start := residentMiB(t)
	most := int64(0)
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		torch.Scope(func() {
			for range 4 {
				torch.Ones([]int{1 + random.IntN(16*floatsPerMiB)>>random.IntN(8)})
			}
			most = max(most, torch.LiveBytes())
		})
	}
	// Keeping one block of each size that this asks for would take about 350 MiB.
	t.Logf("grew by %d MiB for at most %d MiB in use", peakMiB(t)-start, most>>20)
	assert.Less(t, peakMiB(t)-start, 2*int(most>>20)+48)
}

func TestAnImpossibleAllocationIsAnError(t *testing.T) {
	collect()
	before := torch.LiveBytes()
	for _, count := range []int{1 << 58, 1 << 60, 1 << 62} {
		assert.Error(t, torch.Try(func() { torch.Empty([]int{count}) }))
	}
	assert.ErrorContains(t, torch.Try(func() { torch.ToSlice[int](torch.Empty([]int{1 << 50}, torch.Meta)) }), "too large")
	assert.LessOrEqual(t, torch.LiveBytes(), before)
}
