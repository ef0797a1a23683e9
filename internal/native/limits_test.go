package native

import (
	"fmt"
	"os"
	"runtime"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/solo"
)

func TestThreadsFollowACPUQuota(t *testing.T) {
	for name, test := range map[string]struct {
		quota       string
		env         []string
		least, most int
	}{
		"one_core":  {"150000", nil, 1, 1},
		"generous":  {"100000000", nil, 1, runtime.NumCPU()},
		"overruled": {"150000", []string{"OMP_NUM_THREADS=3", "MKL_DYNAMIC=false"}, 3, 3},
	} {
		t.Run(name, func(t *testing.T) {
			if test.env == nil {
				for _, name := range []string{"OMP_NUM_THREADS", "MKL_NUM_THREADS"} {
					t.Setenv(name, "") // so that it is restored
					require.NoError(t, os.Unsetenv(name))
				}
			}
			if !solo.Process(t, test.env...) {
				return
			}
			root = fstest.MapFS{
				"proc/self/cgroup":          {Data: []byte("0::/job\n")},
				"proc/self/mountinfo":       {Data: []byte("30 22 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n")},
				"sys/fs/cgroup/job/cpu.max": {Data: []byte(test.quota + " 100000\n")},
			}
			Pinned(func() {
				elsewhere := make(chan int)
				go func() { elsewhere <- Threads() }()
				assert.Equal(t, Threads(), <-elsewhere)
				assert.GreaterOrEqual(t, Threads(), test.least)
				assert.LessOrEqual(t, Threads(), test.most)
			})
		})
	}
}

func TestALargeHeapIsScannedLessOftenIfThereIsRoom(t *testing.T) {
	for name, test := range map[string]struct{ freeMiB, collections, peakMiB int }{
		"room":    {16 << 10, 4, 4*64 + 192},
		"no_room": {100, 16, 80},
	} {
		t.Run(name, func(t *testing.T) {
			if !solo.Process(t) {
				return
			}
			root = fstest.MapFS{"proc/meminfo": {Data: fmt.Appendf(nil, "MemAvailable: %d kB", test.freeMiB<<10)}}
			pointers := make([]*int, 64<<20/8) // neither its pages nor the tensors' are ever written
			runtime.GC()
			empty, most := NewOp("aten::empty.memory_format"), int64(0)
			for range 128 {
				empty.Call([]int{8 << 20 / 4})
				most = max(most, CPUBytes())
			}
			assert.LessOrEqual(t, int(collections.Load()), test.collections)
			assert.LessOrEqual(t, int(most>>20), test.peakMiB)
			runtime.KeepAlive(pointers)
		})
	}
}
