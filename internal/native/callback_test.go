package native

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/solo"
)

func TestAFailedCallForgetsItsCallbacks(t *testing.T) {
	for name, call := range map[string]func(Callback) (Values, error){
		"refused in Go":    func(f Callback) (Values, error) { return NewFunc("hooks.add").Try(new(Tensor), f) },
		"refused in C++":   func(f Callback) (Values, error) { return NewFunc("hooks.add").Try("x", []any{1, 2i, f}) },
		"no such function": func(f Callback) (Values, error) { return NewFunc("no.such").Try(f) },
	} {
		var collected atomic.Bool
		captured := new([64]byte)
		runtime.AddCleanup(captured, func(flag *atomic.Bool) { flag.Store(true) }, &collected)
		_, err := call(func(Values) []any { return []any{captured[0]} })
		require.Error(t, err, name)
		assert.Eventually(t, func() bool { Collect(); return collected.Load() }, time.Minute, time.Millisecond, name)
	}
}

func TestUnclaimedPanicsAreBounded(t *testing.T) {
	var log panicLog
	first, last := errors.New("first"), errors.New("last")
	swallowed := log.describe(first)
	for range maxUnclaimed {
		log.describe(errors.New("other"))
	}
	err := log.errorFor("while working: " + log.describe(last))
	require.ErrorIs(t, err, last)
	assert.EqualError(t, err, "while working: a Go function that libtorch called panicked: last")
	assert.NotErrorIs(t, log.errorFor(swallowed), first)
}

func TestTheGateAdmitsNoMoreThanItsSize(t *testing.T) {
	g := newGate(3)
	var inside atomic.Int64
	var goroutines sync.WaitGroup
	for range 20 {
		goroutines.Go(func() {
			for range 100 {
				g.enter()
				assert.LessOrEqual(t, inside.Add(1), int64(3))
				runtime.Gosched()
				inside.Add(-1)
				g.leave()
			}
		})
	}
	goroutines.Wait()
}

func TestBargingMakesNoRoomForOthers(t *testing.T) {
	g := newGate(1)
	g.enter()
	g.barge()
	g.leave()
	assert.False(t, g.tryEnter())
	g.leave()
	assert.True(t, g.tryEnter())
	assert.False(t, g.tryEnter())
}

// The shim holds a lock while it asks for a deferred tensor's elements. Operators that wait for the lock
// fill the gate meanwhile, and cannot leave before the callback has run its own operators and returned.
func TestACallbackDoesNotWaitForTheOperatorsThatItBlocks(t *testing.T) {
	if !solo.Process(t) { // a deadlock would take every later test with it
		return
	}
	const float32Type = DType(7)
	ones, sum, item := NewOp("aten::ones"), NewOp("aten::sum"), NewOp("aten::item")
	places := kernels.room.Load()
	elements := Callback(func(Values) []any {
		assert.Eventually(t, func() bool { return kernels.room.Load() < 0 }, time.Minute, time.Millisecond)
		return []any{ones.Call([]int{3}).Tensor(0)}
	})
	x := NewFunc("deferred.from").Call([]int{3}, float32Type, elements).Tensor(0)

	sums := make(chan float64)
	for range places + 2 {
		go func() { sums <- item.Call(sum.Call(x).Tensor(0)).Float(0) }()
	}
	for range places + 2 {
		select {
		case got := <-sums:
			assert.InDelta(t, 3, got, 0)
		case <-time.After(time.Minute):
			require.FailNow(t, "deadlock")
		}
	}
	assert.Equal(t, places, kernels.room.Load(), "every place is free again")
}
