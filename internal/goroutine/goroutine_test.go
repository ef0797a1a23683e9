package goroutine

import (
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
)

// fromDepth makes the stack grow, which moves it.
func fromDepth(frames int) ID {
	if frames > 0 {
		return fromDepth(frames - 1)
	}
	return Current()
}

func TestEachLiveGoroutineKeepsAnIDOfItsOwn(t *testing.T) {
	const count = 200
	var seen sync.Map
	var started, ended sync.WaitGroup
	started.Add(count)
	for range count {
		ended.Go(func() {
			id := Current()
			_, taken := seen.LoadOrStore(id, true)
			assert.False(t, taken)
			started.Done()
			started.Wait()
			runtime.Gosched()
			assert.Equal(t, id, fromDepth(2000))
		})
	}
	ended.Wait()
}
