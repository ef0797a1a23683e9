package cuda

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	memoryStats = native.NewFunc("cuda.memory")
	resetPeaks  = native.NewFunc("cuda.reset_peaks")
	emptyCache  = native.NewFunc("cuda.empty_cache")
)

// MemoryStats describes one GPU's memory, in bytes.
type MemoryStats struct {
	// Allocated is what this process's tensors hold.
	Allocated, PeakAllocated int64
	// Reserved is that, and what libtorch has cached for later tensors.
	Reserved, PeakReserved int64
	// Free and Total are the driver's figures, which count every process.
	Free, Total int64
}

// Memory returns a GPU's memory statistics.
func Memory(device torch.Device) (MemoryStats, error) {
	v, err := memoryStats.Try(device)
	if err != nil {
		return MemoryStats{}, err
	}
	at := func(i int) int64 { return int64(v.Int(i)) }
	return MemoryStats{at(0), at(1), at(2), at(3), at(4), at(5)}, nil
}

// ResetPeaks makes the peaks in a GPU's [MemoryStats] start again from the present values.
func ResetPeaks(device torch.Device) error { return do(resetPeaks, device) }

// EmptyCache returns cached memory on every GPU to the driver, for other processes to use.
func EmptyCache() error { return do(emptyCache) }
