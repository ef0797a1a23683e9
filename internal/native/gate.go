package native

import (
	"math"
	"sync/atomic"
)

// gate is a semaphore that costs one atomic operation while it has room.
type gate struct {
	room atomic.Int64 // negative while goroutines wait
	turn chan struct{}
}

func newGate(size int) *gate {
	g := &gate{turn: make(chan struct{}, math.MaxInt32)}
	g.room.Store(int64(size))
	return g
}

func (g *gate) enter() {
	if g.room.Add(-1) < 0 {
		<-g.turn
	}
}

func (g *gate) leave() {
	if g.room.Add(1) <= 0 {
		g.turn <- struct{}{}
	}
}
