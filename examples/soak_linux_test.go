package examples

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/checkpoint"
)

var (
	soakKills  = flag.Int("soak.kills", 9, "how often TestSlowSoak kills the job")
	soakLosses = flag.Int("soak.losses", 12, "how many ranks TestSlowSoakOfReplacement kills or freezes")
	soakSeed   = flag.Uint64("soak.seed", 1, "seed of the soaks' moments and victims")
)

// endless is a run of gpt on two ranks that the test stops, again and again.
type endless struct {
	t        *testing.T
	dir, run string
	strategy string
}

func newEndless(t *testing.T, strategy string) endless {
	dir := t.TempDir()
	return endless{t, dir, filepath.Join(dir, "run"), strategy}
}

func (e endless) job(args ...string) *job {
	return gpt(e.t, 2, e.dir, append(args, "--accumulate", "2", "--strategy", e.strategy)...)
}

func (e endless) start(args ...string) *job {
	j := e.job(append(args, "--steps", "1000000", "--checkpoint", e.run, "--logdir", e.dir)...)
	j.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	require.NoError(e.t, j.Start())
	return j
}

func (e endless) await(what string, happened func() bool) {
	e.t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !happened(); time.Sleep(2 * time.Millisecond) {
		require.True(e.t, time.Now().Before(deadline), "waiting for %s", what)
	}
}

// awaitTraining returns once the job that was started last has logged a step.
func (e endless) awaitTraining(since time.Time) {
	e.await("a step", func() bool {
		info, err := os.Stat(filepath.Join(e.dir, "metrics.jsonl"))
		return err == nil && info.Size() > 0 && info.ModTime().After(since)
	})
}

func (e endless) saving() bool {
	markers, _ := filepath.Glob(filepath.Join(e.run, "*.incomplete"))
	return len(markers) > 0
}

// ranksOf returns the processes that the launcher started, in rank order.
func (e endless) ranksOf(j *job) (pids [2]int) {
	e.await("the ranks", func() bool {
		pids = [2]int{j.rankPID(0), j.rankPID(1)}
		return pids[0] != 0 && pids[1] != 0
	})
	return pids
}

// savedStep checks that every checkpoint is whole.
func (e endless) savedStep() (step int) {
	reports, err := checkpoint.Verify(e.t.Context(), e.run)
	require.NoError(e.t, err)
	for _, r := range reports {
		require.NoError(e.t, r.Err)
		step = max(step, r.Step)
	}
	return step
}

func (e endless) requireEqualsAnUnbrokenRun() {
	steps := e.savedStep() + 2
	want, got := filepath.Join(e.dir, "want.safetensors"), filepath.Join(e.dir, "got.safetensors")
	e.job("--steps", strconv.Itoa(steps), "--export", got, "--checkpoint", e.run, "--logdir", e.dir).finish(e.t)
	e.job("--steps", strconv.Itoa(steps), "--export", want).finish(e.t)
	requireSameFile(e.t, want, got)
	require.Equal(e.t, steps, strings.Count(string(read(e.t, filepath.Join(e.dir, "metrics.jsonl"))), "\n"), "each step is logged once")
}

func TestSlowSoak(t *testing.T) {
	for _, strategy := range []string{"ddp", "fsdp"} {
		t.Run(strategy, func(t *testing.T) { soak(t, strategy) })
	}
}

func soak(t *testing.T, strategy string) {
	e, random := newEndless(t, strategy), rand.New(rand.NewPCG(*soakSeed, 0))
	step, midSave := 0, 0
	for kill := range *soakKills {
		started := time.Now()
		j := e.start("--save-every", "1", "--keep", "2")
		ranks := e.ranksOf(j)
		delay := time.Duration(random.IntN(600)) * time.Millisecond
		switch kill % 3 {
		case 0: // while it starts or resumes
			time.Sleep(delay)
		case 1:
			e.awaitTraining(started)
			time.Sleep(delay)
		default:
			e.awaitTraining(started)
			e.await("no save", func() bool { return !e.saving() })
			e.await("a save", e.saving)
			time.Sleep(delay / 30)
		}
		require.NoError(t, syscall.Kill([]int{ranks[0], ranks[1], j.Process.Pid}[random.IntN(3)], syscall.SIGKILL))
		require.Error(t, j.Wait())
		require.NotContains(t, j.stderr.String(), "damaged")
		e.await("the ranks to end", func() bool { return !running(ranks[0]) && !running(ranks[1]) })
		if kill%3 != 0 && e.saving() {
			midSave++
		}
		require.GreaterOrEqual(t, e.savedStep(), step, "a checkpoint was lost")
		step = e.savedStep()
	}
	t.Logf("seed %d: %d kills over %d steps, of which %d cut a save short", *soakSeed, *soakKills, step, midSave)
	require.Positive(t, step)
	e.requireEqualsAnUnbrokenRun()
}

func running(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

func TestSignalsSaveAndStop(t *testing.T) {
	e := newEndless(t, "ddp")
	for _, c := range []struct {
		signal  syscall.Signal
		targets func(launcher int, ranks [2]int) []int
	}{
		{syscall.SIGTERM, func(launcher int, _ [2]int) []int { return []int{launcher} }},
		{syscall.SIGINT, func(launcher int, _ [2]int) []int { return []int{-launcher} }}, // Ctrl-C
		{syscall.SIGTERM, func(_ int, ranks [2]int) []int { return ranks[1:] }},
		{syscall.SIGINT, func(launcher int, ranks [2]int) []int { return []int{ranks[0], ranks[1], -launcher} }},
	} {
		started, before := time.Now(), e.savedStep()
		j := e.start()
		ranks := e.ranksOf(j)
		e.awaitTraining(started)
		for _, pid := range c.targets(j.Process.Pid, ranks) {
			require.NoError(t, syscall.Kill(pid, c.signal))
		}
		require.ErrorContains(t, j.Wait(), "exit status 75", "%s", &j.stderr)
		s := j.summary(t)
		require.True(t, s.Stopped)
		require.Greater(t, s.Steps, before)
		require.Equal(t, s.Steps, e.savedStep())
	}
	e.requireEqualsAnUnbrokenRun()
}
