package examples

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// replacing makes a job that launch has returned replace its ranks.
func (j *job) replacing() *job {
	j.Args = slices.Insert(j.Args, 2, "--replace-ranks", "100000")
	return j
}

// rankPID returns 0 while a rank of a job has no process.
func (j *job) rankPID(rank int) int {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", j.Process.Pid))
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(children)) {
			environment, _ := os.ReadFile("/proc/" + child + "/environ")
			if slices.Contains(strings.Split(string(environment), "\x00"), "RANK="+strconv.Itoa(rank)) {
				pid, _ := strconv.Atoi(child)
				return pid
			}
		}
	}
	return 0
}

// loggedStep returns the last step in a folder's metrics, or 0.
func loggedStep(dir string) int {
	text, _ := os.ReadFile(filepath.Join(dir, "metrics.jsonl"))
	text = bytes.TrimSuffix(text, []byte("\n"))
	var last struct{ Step int }
	_ = json.Unmarshal(text[bytes.LastIndexByte(text, '\n')+1:], &last)
	return last.Step
}

// resumedSteps returns the steps at which a job has taken its state from memory.
func (j *job) resumedSteps() (steps []int) {
	for _, match := range regexp.MustCompile(`memory" step=(\d+)`).FindAllStringSubmatch(j.stderr.String(), -1) {
		step, _ := strconv.Atoi(match[1])
		steps = append(steps, step)
	}
	return steps
}

func TestSlowSoakOfReplacement(t *testing.T) {
	for _, c := range []struct {
		name, backend string
		ranks         int
		args          []string
	}{
		{"ddp", "auto", 2, nil},
		{"gloo", "gloo", 3, nil},
		{"hybrid", "auto", 4, []string{"--strategy", "fsdp", "--replicate", "2"}},
		{"fsdp", "auto", 2, []string{"--strategy", "fsdp"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			e := newEndless(t, "")
			job := func(args ...string) *job {
				args = slices.Concat(args, c.args, []string{"--layers", "2", "--accumulate", "2"})
				return gpt(t, c.ranks, e.dir, args...).with("GALLOP_BACKEND="+c.backend, "GALLOP_TIMEOUT=12s")
			}
			soakReplacement(e, job, c.ranks, (*soakLosses+3)/4, c.name)
		})
	}
}

func soakReplacement(e endless, job func(...string) *job, ranks, losses int, name string) {
	t, random := e.t, rand.New(rand.NewPCG(*soakSeed, uint64(len(name)+ranks)))
	j := job("--steps", "1000000", "--checkpoint", e.run, "--logdir", e.dir, "--save-every", "7").replacing()
	require.NoError(t, j.Start())
	defer func() {
		if t.Failed() {
			_ = j.Process.Kill()
			_ = j.Wait()
			t.Log(&j.stderr)
		}
	}()
	furthest := 0
	advance := func() { // by two, as a survivor may still log the update in flight
		from := max(furthest, loggedStep(e.dir))
		e.await("progress", func() bool { return loggedStep(e.dir) >= from+2 })
		furthest = from + 2
	}
	moments := map[string]int{}
	var reached []int
	for loss := range losses {
		moment := []string{"update", "save", "recovery"}[loss%3]
		switch moment {
		case "update":
			advance()
			time.Sleep(time.Duration(random.IntN(100_000)) * time.Microsecond)
		case "save":
			advance()
			e.await("a save", e.saving)
		default:
			time.Sleep(time.Duration(random.IntN(900)) * time.Millisecond)
		}
		signal := syscall.SIGKILL
		if random.IntN(4) == 0 {
			signal = syscall.SIGSTOP
			moments["frozen"]++
		}
		victim, pid := random.IntN(ranks), 0
		e.await("the victim", func() bool {
			pid = j.rankPID(victim)
			return pid != 0 && syscall.Kill(pid, signal) == nil
		})
		reached = append(reached, loggedStep(e.dir))
		e.await("its end", func() bool { return !running(pid) })
		moments[moment]++
	}
	advance()
	require.NoError(t, j.Process.Signal(syscall.SIGTERM))
	require.ErrorContains(t, j.Wait(), "exit status 75")
	require.Contains(t, j.stderr.String(), fmt.Sprintf("replacement %d of", losses))
	setbacks := regexp.MustCompile(`after a rank was lost.*reason=(.*)`).FindAllStringSubmatch(j.stderr.String(), -1)
	reasons := map[string]int{}
	for _, setback := range setbacks {
		reasons[setback[1]]++
	}
	t.Logf("seed %d: %d losses %v over %d steps; %d handovers; went back to a checkpoint: %v", *soakSeed, losses, moments, e.savedStep(), len(j.resumedSteps()), reasons)
	for _, step := range j.resumedSteps() {
		require.True(t, slices.ContainsFunc(reached, func(at int) bool { return at-1 <= step && step <= at+1 }), "it went on from %d, but lost ranks at %v", step, reached)
	}
	if name == "gloo" { // two losses cannot take all three replicas
		require.Empty(t, setbacks)
	}

	steps := strconv.Itoa(e.savedStep() + 2)
	want, got := filepath.Join(e.dir, "want.safetensors"), filepath.Join(e.dir, "got.safetensors")
	job("--steps", steps, "--export", got, "--checkpoint", e.run).finish(t)
	job("--steps", steps, "--export", want).finish(t)
	requireSameFile(t, want, got)
}

// The GAN steps its discriminator before it reduces the generator's gradients, and has no checkpoints here.
func TestSlowAGANOutlivesARank(t *testing.T) {
	dir := t.TempDir()
	gan := func(image string) *job {
		return launch(t, 2, "dcgan", "--data", os.Getenv("GALLOP_TEST_FASHION_MNIST"), "--steps", "150", "--width", "8", "--batch-size", "16", "--image", filepath.Join(dir, image))
	}
	gan("want.png").finish(t)

	j := gan("got.png").replacing()
	log, err := os.Create(filepath.Join(dir, "log"))
	require.NoError(t, err)
	defer log.Close()
	j.Stderr = log
	require.NoError(t, j.Start())
	endless{t: t}.await("a step", func() bool { return bytes.Contains(read(t, log.Name()), []byte("step ")) })
	time.Sleep(100 * time.Millisecond)
	require.NoError(t, syscall.Kill(j.rankPID(0), syscall.SIGKILL))
	j.finish(t)
	require.Contains(t, string(read(t, log.Name())), "the ranks' memory")
	requireSameFile(t, filepath.Join(dir, "want.png"), filepath.Join(dir, "got.png"))
}

func TestTheREADMEsProgramOutlivesARank(t *testing.T) {
	buildTheREADMEsProgram(t)
	unbroken, j := launch(t, 2, "readme"), launch(t, 2, "readme").replacing()
	unbroken.Dir, j.Dir = t.TempDir(), t.TempDir()
	require.NoError(t, unbroken.Run())
	require.NoError(t, j.Start())
	endless{t: t}.await("a step", func() bool { return loggedStep(filepath.Join(j.Dir, "runs/mlp/logs")) > 2 })
	require.NoError(t, syscall.Kill(j.rankPID(1), syscall.SIGKILL))
	require.NoError(t, j.Wait(), "%s", &j.stderr)
	require.Len(t, j.resumedSteps(), 1, "%s", &j.stderr)
	const weights = "runs/mlp/step-00000320/model.safetensors"
	requireSameFile(t, filepath.Join(unbroken.Dir, weights), filepath.Join(j.Dir, weights))
}
