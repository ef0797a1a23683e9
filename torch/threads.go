package torch

import "github.com/gallop-ml/gallop/internal/native"

// maxThreads is far above any machine's cores. OpenMP aborts when it cannot start a team.
const maxThreads = 4096

// Threads returns how many threads a CPU kernel may use: OMP_NUM_THREADS, or else one for each core,
// but no more than a container's CPU quota pays for.
func Threads() int { return native.Threads() }

// WithThreads sets that number for the whole process while f runs, and restores it afterwards, also
// if f panics.
func WithThreads(count int, f func()) {
	if count < 1 || count > maxThreads {
		native.Fail("WithThreads(%d): the count must be from 1 to %d", count, maxThreads)
	}
	previous := native.SetThreads(count)
	defer native.SetThreads(previous)
	f()
}
