// Package ranks runs a test body on several real ranks.
//
//	func TestSum(t *testing.T) {
//		ranks.Run(t, 2, func(t *testing.T) {
//			g := ranks.Group(t)
//			...
//		})
//	}
//
// Each rank is the test binary, run again with a launcher's environment and told to run just this
// test. So a rank also executes whatever the test does before Run, except that earlier calls of Run
// do nothing there; it never gets past its own. Guard work that belongs to the test's own process
// with [InRank], and share files through [Dir], since t.TempDir differs in each process. Subtests
// that call Run need names that are the same in every process.
package ranks

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

// Option changes how [Run] starts or judges ranks.
type Option func(*job)

// Env adds NAME=value pairs to every rank's environment.
func Env(pairs ...string) Option {
	return Command(func(_ int, cmd *exec.Cmd) { cmd.Env = append(cmd.Env, pairs...) })
}

// Command changes each rank's command before it starts: to give it variables of its own, to wrap
// it, or to put another program, such as Python, in its place.
func Command(change func(rank int, cmd *exec.Cmd)) Option {
	return func(j *job) { j.changes = append(j.changes, change) }
}

// Dies says that these ranks must not get to the end of the body: they exit, are killed, or stop. One
// that is still there when the others have finished is killed.
func Dies(ranks ...int) Option { return func(j *job) { j.dying = append(j.dying, ranks...) } }

// Deadline replaces the three minutes after which the ranks are ended and the test fails.
func Deadline(d time.Duration) Option { return func(j *job) { j.deadline = d } }

// Result is how one rank ended.
type Result struct {
	ExitCode int    // -1 after a signal
	Output   string // standard output and error
}

type job struct {
	changes  []func(int, *exec.Cmd)
	dying    []int
	deadline time.Duration
}

// Run runs body on n ranks, and fails the test, showing their output, unless it passes on all. The
// bodies start together, once every rank has loaded libtorch. In a rank, an earlier Run returns nil.
func Run(t *testing.T, n int, body func(t *testing.T), options ...Option) []Result {
	t.Helper()
	id := fmt.Sprintf("%d %s", stateOf(t).nextRun(), t.Name())
	if InRank() {
		if os.Getenv(runVariable) == id {
			beRank(t, body)
		}
		return nil
	}

	j := job{deadline: 3 * time.Minute}
	for _, option := range options {
		option(&j)
	}
	ctx, cancel := context.WithTimeout(t.Context(), j.deadline)
	defer cancel()
	commands := j.commands(ctx, t, n, id)
	outputs := make([]bytes.Buffer, n)
	var expected, dying sync.WaitGroup
	for rank, cmd := range commands {
		cmd.Stdout, cmd.Stderr = &outputs[rank], &outputs[rank]
		if err := cmd.Start(); err != nil {
			t.Fatalf("starting rank %d: %v", rank, err)
		}
		group := &expected
		if slices.Contains(j.dying, rank) && len(j.dying) < n {
			group = &dying
		}
		group.Go(func() { _ = cmd.Wait() }) // ProcessState says how it ended
	}
	expected.Wait()
	late := ctx.Err() != nil
	cancel()
	dying.Wait()

	results := make([]Result, n)
	failed := late
	if late {
		t.Errorf("the ranks had not finished after %v", j.deadline)
	}
	for rank, cmd := range commands {
		r := Result{cmd.ProcessState.ExitCode(), outputs[rank].String()}
		results[rank] = r
		ok := r.ExitCode == 0 && (strings.Contains(r.Output, passedLine) || !isTest(cmd))
		if slices.Contains(j.dying, rank) {
			ok = !strings.Contains(r.Output, passedLine) && !strings.Contains(r.Output, failedLine)
		}
		if !ok {
			failed = true
			t.Errorf("rank %d did not end as expected: %v", rank, cmd.ProcessState)
		}
	}
	if failed {
		for rank, r := range results {
			t.Logf("output of rank %d:\n%s", rank, r.Output)
		}
		t.FailNow()
	}
	return results
}

func (j *job) commands(ctx context.Context, t *testing.T, n int, id string) []*exec.Cmd {
	var pattern []string
	for part := range strings.SplitSeq(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(part)+"$")
	}
	scratch := t.TempDir()
	common := append(os.Environ(),
		runVariable+"="+id, dirVariable+"="+Dir(t), "TMPDIR="+scratch, gateVariable+"="+t.TempDir(),
		"MASTER_ADDR=127.0.0.1", "MASTER_PORT="+strconv.Itoa(FreePort(t)), "OMP_NUM_THREADS=1",
		"WORLD_SIZE="+strconv.Itoa(n), "LOCAL_WORLD_SIZE="+strconv.Itoa(n), "GORACE=atexit_sleep_ms=0")
	commands := make([]*exec.Cmd, n)
	tests := 0
	for rank := range commands {
		cmd := exec.CommandContext(ctx, executable(), "-test.v", "-test.run="+strings.Join(pattern, "/"))
		cmd.Env = append(slices.Clone(common), "RANK="+strconv.Itoa(rank), "LOCAL_RANK="+strconv.Itoa(rank))
		supervise(cmd)
		for _, change := range j.changes {
			change(rank, cmd)
		}
		commands[rank] = cmd
		if isTest(cmd) {
			tests++
		}
	}
	for _, cmd := range commands {
		cmd.Env = append(cmd.Env, countVariable+"="+strconv.Itoa(tests))
	}
	return commands
}

var executable = sync.OnceValue(func() string {
	path, err := os.Executable()
	if err != nil {
		return os.Args[0]
	}
	return path
})

func isTest(cmd *exec.Cmd) bool { return slices.Contains(cmd.Args, executable()) }

// FreePort returns a free loopback port from below the range that the system hands out by itself, so
// that no connection takes it before it is used.
func FreePort(t *testing.T) int {
	t.Helper()
	for range 100 {
		port := 10000 + rand.IntN(22000)
		if listener, err := net.Listen("tcp", "127.0.0.1:"+strconv.Itoa(port)); err == nil {
			listener.Close()
			return port
		}
	}
	t.Fatal("found no free port")
	return 0
}
