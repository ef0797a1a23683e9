package native

import (
	"math"
	"sync/atomic"
)

// Between two collections, what the garbage collector owns on a GPU may grow by a sixteenth, within
// these bounds. That is far less than on the host: a GPU is often nearly full, and a backward pass
// that runs out of memory cannot be tried again.
const (
	minGPUGrowth = 16 << 20
	maxGPUGrowth = 256 << 20
)

// gpuBudget counts the bytes on one GPU whose handles the garbage collector owns.
type gpuBudget struct {
	charged atomic.Int64
	lowest  atomic.Int64 // since the last collection
}

// excess returns the growth since the last collection if that is over the budget, and otherwise 0.
func (b *gpuBudget) excess() int64 {
	lowest := b.lowest.Load()
	if growth := b.charged.Load() - lowest; growth > min(max(lowest/16, minGPUGrowth), maxGPUGrowth) {
		return growth
	}
	return 0
}

var (
	gpuBudgets    [128]gpuBudget
	gpuOverBudget atomic.Bool
)

// gpuCharge is a tensor's memory on a GPU, as the shim reports it: bytes << 8 | the GPU's index.
type gpuCharge uint64

func (c gpuCharge) budget() *gpuBudget { return &gpuBudgets[c&0x7f] }
func (c gpuCharge) bytes() int64       { return int64(c >> 8) }

func (c gpuCharge) add() {
	if c.bytes() == 0 {
		return
	}
	c.budget().charged.Add(c.bytes())
	if c.budget().excess() > 0 {
		gpuOverBudget.Store(true)
	}
}

func (c gpuCharge) remove() {
	if c.bytes() == 0 {
		return
	}
	// A race here only moves the next collection a little.
	if b := c.budget(); b.charged.Add(-c.bytes()) < b.lowest.Load() {
		b.lowest.Store(b.charged.Load())
	}
}

var gpuMemory = NewFunc("cuda.memory")

// gpuExcess returns by how much the GPUs that are over budget have grown, and the least memory that
// one of them has free.
func gpuExcess() (growth, free int64) {
	const cudaDevice, freeBytes = 1 << 8, 4 // as gallop.h codes a device; the place in gpuMemory's results
	free = math.MaxInt64
	for i := range gpuBudgets {
		excess := gpuBudgets[i].excess()
		if excess == 0 {
			continue
		}
		growth += excess
		stats, err := gpuMemory.Try(Device(cudaDevice + i + 1))
		if err != nil { // another kind of accelerator
			return growth, 0
		}
		free = min(free, int64(stats.Int(freeBytes)))
	}
	return growth, free
}

// renewGPUBudgets counts growth from now on.
func renewGPUBudgets() {
	gpuOverBudget.Store(false)
	for i := range gpuBudgets {
		gpuBudgets[i].lowest.Store(gpuBudgets[i].charged.Load())
	}
}
