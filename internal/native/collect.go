package native

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gallop-ml/gallop/internal/quota"
)

// Go's collector sees only the small handles, and would let gigabytes of dead tensors pile up. So a
// collection is forced when native memory has grown by a quarter since the last one, and by minGrowth
// at least, or when a GPU is over its budget.
//
// A collection scans all the pointers on Go's heap, though, and beside millions of records it takes
// longer than making minGrowth of tensors does. There it is put off, as Go puts off its own, by an
// amount in proportion to that work. On a small heap none of the limits below leaves any room.
const (
	minGrowth = 64 << 20

	// A collection is put off until it would take a tenth of the time, scanning a byte in a nanosecond,
	delayPerScannedByte = 10 * time.Nanosecond
	// but by no more than this many bytes of tensors for each byte to scan,
	growthPerScannedByte = 4
	// and only while the host, or the GPU in question, has this many times those bytes free.
	hostReserve, gpuReserve = 2, 8
)

var (
	charged     atomic.Int64  // see reference.charge
	ceiling     atomic.Int64  // native bytes, less minGrowth, at which a collection is due
	collections atomic.Uint64 // how many have been forced

	collecting sync.Mutex
	overdue    delay // guarded by collecting
)

// delay is by how much the next collection has been put off.
type delay struct {
	since time.Time
	bytes int64
}

func isDue(cpuBytes int64) bool {
	return cpuBytes+charged.Load() > ceiling.Load()+minGrowth || gpuOverBudget.Load()
}

func collectIfDue(cpuBytes int64) {
	if !isDue(cpuBytes) {
		return
	}
	collecting.Lock() // others wait here, or they would outrun the collection
	defer collecting.Unlock()
	if !isDue(CPUBytes()) || overdue.extend() {
		return
	}
	collectWith(onHost)
	live := CPUBytes() + charged.Load()
	ceiling.Store(live + max(0, live/4-minGrowth))
	renewGPUBudgets()
	overdue = delay{}
}

// extend puts off a collection that is due by one more budget, and reports whether that was allowed.
func (d *delay) extend() bool {
	sample := []metrics.Sample{{Name: "/gc/scan/total:bytes"}}
	metrics.Read(sample)
	scanned := int64(sample[0].Value.Uint64())
	if d.since.IsZero() {
		d.since = time.Now()
	}
	if scanned*growthPerScannedByte < minGrowth || time.Since(d.since) > time.Duration(scanned)*delayPerScannedByte {
		return false
	}
	used := CPUBytes() + charged.Load()
	gpuGrowth, gpuFree := gpuExcess()
	d.bytes += gpuGrowth
	if growth := used - ceiling.Load(); growth > minGrowth {
		d.bytes += growth
		ceiling.Store(used)
	}
	renewGPUBudgets()
	return d.bytes <= min(scanned*growthPerScannedByte, quota.FreeMemory(root)/hostReserve, gpuFree/gpuReserve)
}

// collectEverything is for when memory has run out.
func collectEverything() { collectWith(anywhere) }

// collectWith collects, and includes some of the tensors in the calling goroutine's scopes.
func collectWith(scoped func(*Tensor) bool) {
	count := collections.Add(1)
	if l := current(); l != nil {
		l.loosen(scoped)
		l.collections = count
	}
	Collect()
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
