package torch_test

import (
	"math/rand/v2"
	"runtime"
	"runtime/metrics"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/solo"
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
			if !solo.Process(t, "GOGC=off") {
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
			t.Logf("peak: %d MiB", solo.PeakMiB(t))
			assert.Less(t, solo.PeakMiB(t), 512)
		})
	}
}

func TestALongComputationInOneScopeIsBounded(t *testing.T) {
	for name, around := range map[string]func(func()){
		"scope":  torch.Scope,
		"nested": func(f func()) { torch.Scope(func() { torch.NoGrad(func() { torch.Scope(f) }) }) },
		"roaming": func(f func()) {
			whileThreadsAreTaken(func() { torch.Scope(func() { torch.NoGrad(f) }) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			if !solo.Process(t, "GOGC=off") {
				return
			}
			var first, last, kept *torch.Tensor
			most := int64(0)
			around(func() {
				first, kept = torch.Zeros([]int{floatsPerMiB}), one()
				last = first
				for i := range 600 {
					if i%2 == 0 {
						last = last.AddScalar(1)
					} else { // its result arrives from an inner scope
						last = torch.Tidy(func() *torch.Tensor { return last.AddScalar(2).AddScalar(-1) })
					}
					most = max(most, torch.LiveBytes())
				}
				assert.InDelta(t, 600, last.Sub(first).Max().Item(), 0)
				kept.Keep()
			})
			assert.Less(t, most>>20, int64(80))
			assert.Equal(t, []bool{false, false, true}, alive(first, last, kept), "the scope's end still frees")
			assert.Equal(t, 1, torch.LiveTensors())
			kept = nil
			native.Collect()
			assert.Zero(t, torch.LiveTensors())
		})
	}
}

func TestTidyReturnsATensorThatOutlivedACollection(t *testing.T) {
	var result *torch.Tensor
	torch.Scope(func() {
		result = torch.Tidy(func() *torch.Tensor {
			early := one()
			for before := forcedCollections(); forcedCollections() == before; {
				torch.Empty([]int{16 * floatsPerMiB})
			}
			return early
		})
		native.Collect()
		assert.Equal(t, []bool{true}, alive(result))
	})
	assert.Equal(t, []bool{false}, alive(result))
}

// The scope's goroutine never finds memory over the limit: the other one has always just collected.
func TestAScopeIsBoundedWhenAnotherGoroutineCollects(t *testing.T) {
	if !solo.Process(t, "GOGC=off") {
		return
	}
	torch.Scope(func() {
		for range 100 {
			torch.Empty([]int{4 * floatsPerMiB})
			var other sync.WaitGroup
			other.Go(func() {
				for before := forcedCollections(); forcedCollections() == before; {
					torch.Empty([]int{16 * floatsPerMiB})
				}
			})
			other.Wait()
		}
		assert.Less(t, torch.LiveBytes()>>20, int64(64))
	})
}

func TestTinyTensorsInOneScopeAreBounded(t *testing.T) {
	if !solo.Process(t, "GOGC=off") {
		return
	}
	torch.Scope(func() {
		x, most := one(), 0
		for range 500_000 {
			x.Detach()
			most = max(most, torch.LiveTensors())
		}
		assert.Less(t, most, 300_000)
	})
	native.Collect()
	assert.Zero(t, torch.LiveTensors())
}

func forcedCollections() uint64 {
	sample := []metrics.Sample{{Name: "/gc/cycles/forced:gc-cycles"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

func TestStepsThatRepeatForceNoCollection(t *testing.T) {
	if !solo.Process(t) {
		return
	}
	step := func() {
		torch.Scope(func() {
			var activations tensors
			for range 50 {
				activations = append(activations, torch.Empty([]int{8 * floatsPerMiB}))
			}
			runtime.KeepAlive(activations)
		})
	}
	step()
	before := forcedCollections()
	for range 5 {
		step()
	}
	assert.Equal(t, before, forcedCollections())
}

func TestScopedStepsAreFlatWithoutTheCollector(t *testing.T) {
	if !solo.Process(t, "GOGC=off") {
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
			warm = solo.ResidentMiB(t)
		}
		assert.Equal(t, []any{handles, bytes}, []any{torch.LiveTensors(), torch.LiveBytes()})
	}
	assert.Less(t, solo.ResidentMiB(t)-warm, 50)
}

func TestVaryingShapesDoNotPileUpInTheAllocator(t *testing.T) {
	if !solo.Process(t) {
		return
	}
	torch.Ones(nil)
	start := solo.ResidentMiB(t)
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
	t.Logf("grew by %d MiB for at most %d MiB in use", solo.PeakMiB(t)-start, most>>20)
	assert.Less(t, solo.PeakMiB(t)-start, 2*int(most>>20)+48)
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
