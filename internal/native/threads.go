package native

import (
	"cmp"
	"fmt"
	"os"
	"sync"

	"github.com/gallop-ml/gallop/internal/quota"
)

// root is where the system's limits are read.
var root = os.DirFS("/")

var (
	firstCall sync.Once

	threadCount    = NewFunc("threads.count")
	setThreadCount = NewFunc("threads.set_count")
)

// Threads returns how many threads a CPU kernel on the calling goroutine may use.
func Threads() int { return threadCount.Call().Int(0) }

// SetThreads sets that number for the whole process.
func SetThreads(count int) (previous int) { return setThreadCount.Call(count).Int(0) }

// startOpenMP comes before any other call.
func startOpenMP() {
	// Left to itself, Call would look these up, and for that wait for firstCall.
	_, countErr := threadCount.lookUp()
	_, setErr := setThreadCount.lookUp()
	if err := cmp.Or(countErr, setErr); err != nil {
		panic(binding.Error(err))
	}
	threads := Threads() // which starts it
	removeRegistration()

	// libtorch starts a thread for each of the host's cores. Under a CPU quota, those would spend
	// most of each period stopped.
	cores, limited := quota.Cores(root)
	chosen := os.Getenv("OMP_NUM_THREADS") != "" || os.Getenv("MKL_NUM_THREADS") != ""
	if limited && cores < threads && !chosen {
		SetThreads(cores)
	}
}

// removeRegistration deletes the file by which LLVM's and Intel's OpenMP notice a second copy of
// themselves while they load. They would delete it in an exit handler, but Go runs none.
func removeRegistration() {
	name := fmt.Sprintf("__KMP_REGISTERED_LIB_%d_%d", os.Getpid(), os.Getuid())
	for _, dir := range []string{"/dev/shm/", "/tmp/"} { // the second where there is no first
		_ = os.Remove(dir + name) // GNU's OpenMP makes none
	}
}
