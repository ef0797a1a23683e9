package main

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/home"
)

// TestMain makes the test binary the tool when asked, since the tool starts copies of itself.
func TestMain(m *testing.M) {
	if os.Getenv("GALLOP_TEST_AS_TOOL") != "" {
		main()
	}
	os.Exit(m.Run())
}

type outcome struct {
	code           int
	stdout, stderr string
}

// gallop runs the tool in a new process.
func gallop(t *testing.T, env []string, args ...string) outcome {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, os.Args[0], args...)
	cmd.Env = append(append(os.Environ(), "GALLOP_TEST_AS_TOOL=1"), env...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	_ = cmd.Run()
	assert.NoError(t, ctx.Err(), "the tool hung")
	return outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func TestBadCommandLines(t *testing.T) {
	for args, want := range map[string]string{
		"lunch":                              "launch",
		"launch -- true":                     "how many ranks",
		"launch -n two -- true":              `see "gallop launch --help"`,
		"launch -n 0 -- true":                "at least 1",
		"launch -n 2":                        "no command",
		"launch -n 2 --nnodes 0 true":        "at least 1",
		"launch -n 2 --nnodes 2 true":        "needs --node-rank",
		"launch -n 2 --grace 0s true":        "more than zero",
		"setup --libtorch=":                  "empty path",
		"setup --libtorch /nowhere":          "is not a libtorch",
		"setup --libtorch a --python python": "only one",
		"setup --cuda --prefer-cuda":         "none of the others",
		"gpus":                               "run `gallop setup`",
		"doctor":                             "run `gallop setup`",
	} {
		t.Run(args, func(t *testing.T) {
			got := gallop(t, []string{"GALLOP_HOME=" + t.TempDir(), "GALLOP_RUNTIME="}, strings.Fields(args)...)
			assert.Equal(t, 1, got.code)
			assert.Contains(t, got.stderr, want)
		})
	}
}

func TestLaunchEndsWithTheFirstFailure(t *testing.T) {
	got := gallop(t, nil, "launch", "-n", "2", "sh", "-c",
		`[ $RANK = 1 ] && { echo out of cheese >&2; exit 7; }; trap 'echo ended >&2; exit 1' TERM; sleep 600 & wait`)
	assert.Equal(t, 7, got.code)
	assert.Empty(t, got.stdout)
	assert.True(t, strings.HasSuffix(got.stderr, "[rank 1] out of cheese\n"), got.stderr)
}

// Rank 0 is a real one, which gives up on rank 1 and so is the first to exit.
func TestLaunchReportsTheRankThatTheOthersWaitedFor(t *testing.T) {
	got := gallop(t, []string{"GALLOP_TIMEOUT=1s"}, "launch", "-n", "2", "sh", "-c",
		`[ $RANK = 0 ] && exec "$0" self-test; trap 'exit 7' TERM; sleep 600 & wait`, os.Args[0])
	assert.Equal(t, 7, got.code)
	assert.Regexp(t, `rank 1 \(pid \d+\) exited with code 7\n$`, got.stderr)
}

func TestTwoLaunchersMakeOneJob(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	port := listener.Addr().(*net.TCPAddr).Port
	require.NoError(t, listener.Close())

	var nodes [2]outcome
	var both sync.WaitGroup
	for i := range nodes {
		both.Go(func() {
			args := fmt.Sprintf("launch -n 2 --nnodes 2 --node-rank %d --master-addr 127.0.0.1 --master-port %d", i, port)
			nodes[i] = gallop(t, nil, append(strings.Fields(args), os.Args[0], "self-test")...)
		})
	}
	both.Wait()
	for _, node := range nodes {
		assert.Zero(t, node.code, node.stderr)
	}
	assert.Contains(t, nodes[0].stdout, "4 ranks agree")
}

func TestDoctor(t *testing.T) {
	got := gallop(t, nil, "doctor")
	require.Zero(t, got.code, got.stderr)
	assert.Regexp(t, `libtorch +2\.\d+`, got.stdout)
	assert.Contains(t, got.stdout, "auto: 2 ranks agree over shared memory\n")
	assert.Contains(t, got.stdout, "gloo: 2 ranks agree over gloo\n")
	if strings.Contains(got.stdout, "CUDA build") {
		assert.Regexp(t, `nvrtc +\d+\.\d+ compiles`, got.stdout)
	}

	got = gallop(t, []string{"GALLOP_CHECKS=perhaps"}, "doctor")
	assert.Equal(t, 1, got.code)
	assert.Contains(t, got.stderr, "the self-test failed")
}

func TestProbe(t *testing.T) {
	t.Setenv("GALLOP_TEST_AS_TOOL", "1")
	working, err := home.Runtime()
	require.NoError(t, err)
	require.NoError(t, probe(t.Context(), working))

	damaged := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(damaged, home.Library), []byte("\x7fELF"), 0o644))
	err = probe(t.Context(), damaged)
	require.ErrorContains(t, err, "cannot load the runtime")
	assert.NotContains(t, err.Error(), "GALLOP_RUNTIME")
}
