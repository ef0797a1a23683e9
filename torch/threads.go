package torch

import "github.com/gallop-ml/gallop/internal/native"

var (
	threadCount    = native.NewFunc("threads.count")
	setThreadCount = native.NewFunc("threads.set_count")
)

// maxThreads is far above any machine's cores. OpenMP aborts when it cannot start a team.
const maxThreads = 4096

// Threads returns how many threads a CPU kernel may use: OMP_NUM_THREADS, or else one for each core.
func Threads() int { return threadCount.Call().Int(0) }

// WithThreads sets that number for the whole process while f runs, and restores it afterwards, also
// if f panics.
func WithThreads(count int, f func()) {
	if count < 1 || count > maxThreads {
		native.Fail("WithThreads(%d): the count must be from 1 to %d", count, maxThreads)
	}
	previous := setThreadCount.Call(count).Int(0)
	defer setThreadCount.Call(previous)
	f()
}
