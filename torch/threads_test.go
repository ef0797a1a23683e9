package torch_test

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/solo"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

func TestShortLivedGoroutinesDoNotMultiplyThreads(t *testing.T) {
	direct := func(f func()) { f() }
	for name, test := range map[string]struct {
		together int
		around   func(func())
	}{
		"in_turn":        {1, direct},
		"at_once":        {200, direct},
		"in_turn_scoped": {1, torch.Scope},
		"at_once_scoped": {200, torch.Scope},
	} {
		t.Run(name, func(t *testing.T) {
			const team = 4
			if !solo.Process(t, "OMP_NUM_THREADS=4", "MKL_DYNAMIC=false", "OMP_WAIT_POLICY=passive", "KMP_BLOCKTIME=0", "GOMAXPROCS=2") {
				return
			}
			assert.Equal(t, team, torch.Threads())
			x, w := torch.Randn([]int{4, 8, 16, 16}), torch.Randn([]int{8, 8, 3, 3})
			convolve := func(rounds int) (threads, memory int) {
				for range rounds * 200 / test.together {
					var goroutines sync.WaitGroup
					for range test.together {
						goroutines.Go(func() { test.around(func() { aten.Conv2d(x, w).Free() }) })
					}
					goroutines.Wait()
				}
				return solo.Threads(t), solo.ResidentMiB(t)
			}
			warmThreads, warmMemory := convolve(2)
			threads, memory := convolve(3)
			t.Logf("%d threads and %d MiB, then %d and %d", warmThreads, warmMemory, threads, memory)
			// Some goroutines in scopes have threads of their own. Only a few of those may have a team.
			limit := 20 * team
			if name == "at_once_scoped" {
				limit += 64
			}
			assert.Less(t, threads, limit)
			assert.Less(t, memory-warmMemory, 50)
		})
	}
}

func TestOpenMPHasNoFileToLeaveBehind(t *testing.T) {
	if !solo.Process(t) {
		return
	}
	files := func() []string {
		found, err := filepath.Glob(fmt.Sprintf("/dev/shm/__KMP_*_%d_*", os.Getpid()))
		require.NoError(t, err)
		return found
	}
	require.NoError(t, native.Load()) // all that a launcher does
	assert.Empty(t, files())
	torch.WithThreads(2, func() { torch.Ones([]int{1 << 20}).Sum() })
	assert.Empty(t, files())
}

func TestOverridesEndWhenTheirBodyPanics(t *testing.T) {
	threads, kernels := torch.Threads(), torch.Kernels()
	elsewhere := func() int {
		count := make(chan int)
		go torch.Scope(func() { count <- torch.Threads() })
		return <-count
	}
	other := map[bool]torch.KernelSet{true: torch.KernelsPyTorch, false: torch.KernelsTuned}[kernels == torch.KernelsTuned]
	assert.PanicsWithValue(t, "stop", func() {
		torch.WithThreads(threads+1, func() {
			torch.WithKernels(other, func() {
				assert.Equal(t, []any{threads + 1, threads + 1, other}, []any{torch.Threads(), elsewhere(), torch.Kernels()})
				panic("stop")
			})
		})
	})
	assert.Equal(t, []any{threads, threads, kernels}, []any{torch.Threads(), elsewhere(), torch.Kernels()})
	assert.ErrorContains(t, torch.Try(func() { torch.WithThreads(0, nil) }), "from 1 to")
	assert.ErrorContains(t, torch.Try(func() { torch.WithKernels("fast", nil) }), `"fast" is neither`)
}

func TestAnOverrideInASerialWorkerRestoresTheProcessCount(t *testing.T) {
	torch.WithThreads(3, func() {
		native.Serial(func() { torch.WithThreads(2, func() { assert.Equal(t, 1, torch.Threads()) }) })
		assert.Equal(t, 3, torch.Threads())
	})
}

func TestModesStayWithTheirGoroutine(t *testing.T) {
	x := leaf(2)
	modes := []func(func()){torch.NoGrad, torch.InferenceMode, torch.EnableGrad, torch.Scope}
	var goroutines sync.WaitGroup
	for i := range 8 {
		goroutines.Go(func() {
			for round := range 40 {
				mode, fails := (i+round)%len(modes), round%5 == 0
				err := torch.Try(func() {
					modes[mode](func() {
						time.Sleep(100 * time.Microsecond)
						assert.Equal(t, mode >= 2, x.Exp().RequiresGrad())
						if fails {
							x.Mm(x)
						}
					})
				})
				assert.Equal(t, fails, err != nil)
				assert.True(t, torch.IsGradEnabled())
			}
		})
	}
	goroutines.Wait()
}

func TestGoexitInACallbackLeavesNoModeBehind(t *testing.T) {
	if !solo.Process(t) {
		return
	}
	exits := identity(func(pass, tensors) tensors { runtime.Goexit(); return nil })
	for range 50 {
		var goroutine sync.WaitGroup
		goroutine.Go(func() { exits.Apply(leaf())[0].Backward() })
		goroutine.Wait()
		assert.True(t, torch.IsGradEnabled())
	}
}
