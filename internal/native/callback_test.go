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
