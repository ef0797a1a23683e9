package torch_test

import (
	"bytes"
	"runtime"
	"runtime/debug"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/testing/solo"
	"github.com/gallop-ml/gallop/torch"
)

// whileThreadsAreTaken runs f while so many goroutines wait in scopes that f's get no thread of their own.
func whileThreadsAreTaken(f func()) {
	var entered, left sync.WaitGroup
	done := make(chan struct{})
	defer left.Wait()
	defer close(done)
	for range 64 + 2*runtime.GOMAXPROCS(0) {
		entered.Add(1)
		left.Go(func() { torch.Scope(func() { entered.Done(); <-done }) })
	}
	entered.Wait()
	f()
}

func TestThousandsOfScopesThatWaitForEachOtherShareThreads(t *testing.T) {
	if !solo.Process(t, "GOMAXPROCS=2", "OMP_NUM_THREADS=1") {
		return
	}
	const count = 3000
	debug.SetMaxThreads(500) // Go ends the process beyond this
	x := leaf(4, 4)
	modes := []func(func()){
		torch.Scope, torch.NoGrad, torch.InferenceMode,
		func(f func()) { amp.Autocast(torch.CPU, amp.BFloat16, f) },
		func(f func()) { torch.NoGrad(func() { torch.EnableGrad(f) }) },
	}
	var arrived, finished sync.WaitGroup
	arrived.Add(count)
	for i := range count {
		finished.Go(func() {
			mode := i % len(modes)
			var mine, product *torch.Tensor
			torch.Scope(func() {
				modes[mode](func() {
					mine = torch.Full(nil, i).Keep()
					arrived.Done()
					arrived.Wait()
					product = x.Mm(x)
					assert.Equal(t, mode != 1 && mode != 2, product.RequiresGrad())
					assert.Equal(t, mode == 3, product.DType() == torch.BFloat16)
				})
				assert.True(t, torch.IsGradEnabled())
			})
			assert.Equal(t, []bool{false}, alive(product))
			assert.InDelta(t, i, mine.Item(), 0)
			mine.Free()
		})
	}
	finished.Wait()
	t.Logf("%d threads", solo.Threads(t))
	assert.Less(t, solo.Threads(t), 200)
	assert.LessOrEqual(t, torch.LiveTensors(), 2, "x, and what it was made from")
}

func TestAGoroutineWithNoThreadOfItsOwnBehavesAlike(t *testing.T) {
	whileThreadsAreTaken(func() {
		TestScopesNestAndKeepEscapesThemAll(t)
		TestAScopeFreesWhenItsBodyPanics(t)
		TestPullWorksInsideAPinnedFunction(t)
		TestModesStayWithTheirGoroutine(t)

		x := leaf(3)
		var inCallback []bool
		x.RegisterHook(func(*torch.Tensor) *torch.Tensor {
			inCallback = append(inCallback, torch.IsGradEnabled())
			return nil
		})
		torch.Scope(func() { x.Sum().Backward() })
		exp := func(x *torch.Tensor) *torch.Tensor { return x.Exp() }
		torch.EnableGrad(func() { torch.Checkpoint(exp, x).Sum().Backward() })
		assert.Equal(t, []bool{false, false}, inCallback, "libtorch's mode holds in a hook")

		var trace bytes.Buffer
		torch.NoGrad(func() {
			require.NoError(t, torch.Profile(&trace, func() {
				torch.Annotate("inner", func() { assert.False(t, x.Exp().RequiresGrad()) })
			}))
			assert.False(t, x.Exp().RequiresGrad())
		})
		assert.Contains(t, trace.String(), "aten::exp")

		ran := false
		assert.Error(t, torch.Try(func() { amp.Autocast(torch.Meta, amp.BFloat16, func() { ran = true }) }))
		assert.False(t, ran)
		assert.True(t, torch.IsGradEnabled())
	})
}
