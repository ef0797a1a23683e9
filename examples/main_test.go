package examples

import (
	"bytes"
	"context"
	"encoding/json"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var bin string // the folder of the built programs

func TestMain(m *testing.M) {
	if bin = os.Getenv("GALLOP_TEST_PROGRAMS"); bin != "" { // built already, perhaps on a host with Go
		os.Exit(m.Run())
	}
	var err error
	if bin, err = os.MkdirTemp("", "gallop-examples"); err != nil {
		log.Fatal(err)
	}
	output, err := exec.Command("go", "build", "-o", bin, "../cmd/gallop", "./mnist", "./gpt", "./dcgan", "./classify", "./exported", "./chat", "./images", "./codec").CombinedOutput()
	status := 1
	if err != nil {
		log.Printf("%v\n%s", err, output)
	} else {
		status = m.Run()
	}
	_ = os.RemoveAll(bin)
	os.Exit(status)
}

// job is a command, with its output.
type job struct {
	*exec.Cmd
	stdout, stderr bytes.Buffer
}

// command runs on the CPU with one thread a rank, so that its bits do not depend on the machine's size.
func command(t *testing.T, program string, args ...string) *job {
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	t.Cleanup(cancel)
	j := &job{Cmd: exec.CommandContext(ctx, program, args...)}
	j.Env = append(os.Environ(), "OMP_NUM_THREADS=1", "CUDA_VISIBLE_DEVICES=")
	j.Stdout, j.Stderr = &j.stdout, &j.stderr
	return j
}

// launch runs an example on some ranks, or with no launcher if that is 0.
func launch(t *testing.T, ranks int, example string, args ...string) *job {
	if ranks == 0 {
		return command(t, filepath.Join(bin, example), args...)
	}
	return command(t, filepath.Join(bin, "gallop"), append([]string{"launch", "-n", strconv.Itoa(ranks), "--", filepath.Join(bin, example)}, args...)...)
}

func (j *job) with(variables ...string) *job {
	j.Env = append(j.Env, variables...)
	return j
}

type summary struct {
	Steps, Evaluated, Records int
	Loss, Accuracy            float64
	Seconds                   float64 `json:"train_seconds"`
	PixelError                float64 `json:"pixel_error"`
	EvalLoss                  float64 `json:"eval_loss"`
	EvalLossBefore            float64 `json:"eval_loss_before"`
	Stopped                   bool
}

// finish waits for the job, which it starts if need be, and reads its last line.
func (j *job) finish(t *testing.T) summary {
	t.Helper()
	if j.Process == nil {
		require.NoError(t, j.Start())
	}
	err := j.Wait()
	require.NoError(t, err, "%s\n%s", j, &j.stderr)
	return j.summary(t)
}

func (j *job) summary(t *testing.T) (s summary) {
	t.Helper()
	lines := strings.Split(strings.TrimSpace(j.stdout.String()), "\n")
	require.NoError(t, json.Unmarshal([]byte(lines[len(lines)-1]), &s), "%s", &j.stdout)
	t.Logf("%s: %s", strings.ReplaceAll(strings.Join(j.Args, " "), bin+"/", ""), lines[len(lines)-1])
	return s
}

// fails runs the job, and returns its message.
func (j *job) fails(t *testing.T) string {
	t.Helper()
	require.ErrorContains(t, j.Run(), "exit status 1", "%s", &j.stderr)
	require.NotContains(t, j.stderr.String(), "goroutine ", "a crash")
	return j.stderr.String()
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return content
}

func requireSameFile(t *testing.T, want, got string) {
	t.Helper()
	require.True(t, bytes.Equal(read(t, want), read(t, got)), "%s differs from %s", got, want)
}
