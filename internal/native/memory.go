package native

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
)

// minGrowth is how far native memory may always grow before it forces a collection.
const minGrowth = 64 << 20

var (
	liveTensors atomic.Int64
	charged     atomic.Int64 // see reference.charge
	ceiling     atomic.Int64 // native bytes, less minGrowth, that force the next collection
	collecting  sync.Mutex

	cpuBytes = NewFunc("memory.cpu_bytes")
	memoryOf = NewFunc("tensor.memory")
)

// LiveTensors returns the number of tensor handles that have not been released.
func LiveTensors() int { return int(liveTensors.Load()) }

// CPUBytes returns the bytes that CPU tensors hold.
func CPUBytes() int64 {
	c := cpuBytes.Begin()
	c.Run()
	defer c.End()
	return int64(c.NextInt())
}

// relieve collects garbage once native memory has grown by a quarter since the last time, or a GPU
// is over its budget. Go's collector sees only the small handles, and would let gigabytes of dead
// tensors pile up.
func relieve(cpuBytes int64) {
	over := func(cpuBytes int64) bool {
		return cpuBytes+charged.Load() > ceiling.Load()+minGrowth || gpuOverBudget.Load()
	}
	if !over(cpuBytes) {
		return
	}
	collecting.Lock() // others wait here, or they would outrun the collection
	defer collecting.Unlock()
	if over(CPUBytes()) {
		Collect()
		live := CPUBytes() + charged.Load()
		ceiling.Store(live + max(0, live/4-minGrowth))
		renewGPUBudgets()
	}
}

// Collect runs the garbage collector, and waits until the tensors it found dead are released.
func Collect() {
	runtime.GC()
	counts := []metrics.Sample{{Name: "/gc/cleanups/queued:cleanups"}, {Name: "/gc/cleanups/executed:cleanups"}}
	metrics.Read(counts)
	queued := counts[0].Value.Uint64()
	// Cleanups that are not ours may block, so wait only while they make progress.
	for done, since := uint64(0), time.Now(); time.Since(since) < 100*time.Millisecond; runtime.Gosched() {
		metrics.Read(counts[1:])
		switch now := counts[1].Value.Uint64(); {
		case now >= queued:
			return
		case now > done:
			done, since = now, time.Now()
		}
	}
}

// WithBytes shows f the memory of a contiguous CPU tensor, to read or write in place. f must not
// keep the slice.
func WithBytes(t *Tensor, f func([]byte)) {
	memory := memoryOf.Call(t)
	defer memory.Object(0).Free()
	f(unsafe.Slice((*byte)(foreignPointer(uintptr(memory.Int(1)))), memory.Int(2)))
}
