package native

import (
	"math"
	"sync/atomic"
)

// gate is a semaphore that costs one atomic write while it has room.
type gate struct {
	room  atomic.Int64 // negative while goroutines wait
	extra atomic.Int64 // how many have barged in past its size
	turn  chan struct{}
}

func newGate(size int) *gate {
	g := &gate{turn: make(chan struct{}, math.MaxInt32)}
	g.room.Store(int64(size))
	return g
}

// tryEnter takes a place if one is free.
func (g *gate) tryEnter() bool { return takeOne(&g.room) }

// enter waits for a place.
func (g *gate) enter() {
	if g.room.Add(-1) < 0 {
		<-g.turn
	}
}

// barge enters at once. If the gate is full, the next to leave frees no place.
func (g *gate) barge() {
	if !g.tryEnter() {
		g.extra.Add(1)
	}
}

func (g *gate) leave() {
	if takeOne(&g.extra) {
		return
	}
	if g.room.Add(1) <= 0 {
		g.turn <- struct{}{}
	}
}

// takeOne lowers a count if it is positive.
func takeOne(count *atomic.Int64) bool {
	for n := count.Load(); n > 0; n = count.Load() {
		if count.CompareAndSwap(n, n-1) {
			return true
		}
	}
	return false
}
