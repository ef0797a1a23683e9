package ranks

import (
	"fmt"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

const (
	runVariable   = "GALLOP_TEST_RANKS_RUN"   // which call of Run this process is a rank of
	dirVariable   = "GALLOP_TEST_RANKS_DIR"   // what Dir returns
	gateVariable  = "GALLOP_TEST_RANKS_GATE"  // a folder in which ranks report that they are ready
	countVariable = "GALLOP_TEST_RANKS_COUNT" // how many will

	passedLine = "ranks: the body passed\n"
	failedLine = "ranks: the body failed\n"
)

// InRank reports whether this process is a rank, rather than the test's own.
func InRank() bool { return os.Getenv(runVariable) != "" }

// Rank returns this rank's number, without joining a group.
func Rank() int {
	rank, _ := strconv.Atoi(os.Getenv("RANK")) // 0 in the test's own process
	return rank
}

// Dir returns a temporary folder that a test shares with the ranks of all its calls of [Run]. Pass
// the t that Run gets, or the body's.
func Dir(t *testing.T) string {
	if InRank() {
		return os.Getenv(dirVariable)
	}
	return stateOf(t).dir()
}

// Group joins the ranks with the default settings, and closes the group when t ends.
func Group(t *testing.T) *dist.Group {
	t.Helper()
	g, err := dist.Init(t.Context(), dist.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { g.Close() })
	return g
}

// state is what this package remembers of one test.
type state struct {
	runs int
	dir  func() string
}

var states sync.Map // by *testing.T

func stateOf(t *testing.T) *state {
	s, known := states.LoadOrStore(t, &state{dir: sync.OnceValue(t.TempDir)})
	if !known {
		t.Cleanup(func() { states.Delete(t) })
	}
	return s.(*state)
}

func (s *state) nextRun() int {
	s.runs++
	return s.runs
}

// beRank runs the body and ends the process.
func beRank(t *testing.T, body func(t *testing.T)) {
	ran := false
	passed := t.Run("rank", func(t *testing.T) {
		waitForOthers(t)
		body(t)
		ran = true
	})
	if !passed || !ran || t.Failed() {
		fmt.Print(failedLine)
		os.Exit(1)
	}
	fmt.Print(passedLine)
	os.Exit(0)
}

// waitForOthers keeps the time that processes take to start, on a busy machine, out of the short
// timeouts that tests set.
func waitForOthers(t *testing.T) {
	require.NoError(t, torch.Try(func() { torch.Zeros([]int{1}).Free() }))
	gate := os.Getenv(gateVariable)
	ready, err := os.CreateTemp(gate, "")
	require.NoError(t, err)
	ready.Close()
	count, err := strconv.Atoi(os.Getenv(countVariable))
	require.NoError(t, err)
	for {
		entries, err := os.ReadDir(gate)
		require.NoError(t, err)
		if len(entries) >= count {
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
}
