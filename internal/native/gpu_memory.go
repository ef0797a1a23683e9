package native

import "sync/atomic"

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
	charged, lowest := c.budget().charged.Add(c.bytes()), c.budget().lowest.Load()
	if charged-lowest > min(max(lowest/16, minGPUGrowth), maxGPUGrowth) {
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

// renewGPUBudgets follows a collection.
func renewGPUBudgets() {
	gpuOverBudget.Store(false)
	for i := range gpuBudgets {
		gpuBudgets[i].lowest.Store(gpuBudgets[i].charged.Load())
	}
}
