package launch

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A result is what a job of shell ranks did.
type result struct {
	stdout, stderr string
	err            error
}

// prelude lets shell ranks order their steps, by files in $DIR.
const prelude = `
mark() { : >"$DIR/$1"; }
await() { until [ -e "$DIR/$1" ]; do sleep 0.02; done; }
die() { echo $$ >"$DIR/pid"; mv "$DIR/pid" "$DIR/dying"; exit "$1"; }
await_death() { await dying; while kill -0 "$(cat "$DIR/dying")" 2>/dev/null; do sleep 0.02; done; }
blame() { "$TEST_BINARY" -blame "$1"; }
`

func runScript(t *testing.T, c Config, script string) result {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var stdout, stderr bytes.Buffer
	c.Command = []string{"sh", "-c", prelude + script}
	c.Env = append(c.Env, "DIR="+t.TempDir(), "TEST_BINARY="+os.Args[0])
	c.Stdout, c.Stderr = &stdout, &stderr
	err := Run(ctx, c)
	require.NoError(t, ctx.Err(), "the job hung")
	return result{stdout.String(), stderr.String(), err}
}

func lines(s string) []string { return strings.Split(strings.TrimSuffix(s, "\n"), "\n") }

func TestEnvironment(t *testing.T) {
	const show = `echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT`
	t.Setenv("OMP_NUM_THREADS", "")
	require.NoError(t, os.Unsetenv("OMP_NUM_THREADS"))
	for name, tc := range map[string]struct {
		config Config
		script string
		want   []string
	}{
		"one node": {
			Config{Ranks: 2, MasterPort: 1234}, show,
			[]string{"0/2 0/2 0/1 127.0.0.1:1234", "1/2 1/2 0/1 127.0.0.1:1234"},
		},
		"the last of three nodes": {
			Config{Ranks: 2, Nodes: 3, NodeRank: 2, MasterAddr: "localhost"}, show,
			[]string{"4/6 0/2 2/3 localhost:29500", "5/6 1/2 2/3 localhost:29500"},
		},
		"an outer job's variables are replaced": {
			Config{Ranks: 1, Env: []string{"RANK=9", "TORCHELASTIC_USE_AGENT_STORE=True"}},
			`echo $RANK $TORCHELASTIC_USE_AGENT_STORE`, []string{"0 False"},
		},
		"the user's thread count stands": {
			Config{Ranks: 2, Env: []string{"OMP_NUM_THREADS=5"}}, `echo $OMP_NUM_THREADS`, []string{"5", "5"},
		},
		"more ranks than cores": {
			Config{Ranks: physicalCores() + 1}, `[ $RANK != 0 ] || echo $OMP_NUM_THREADS`, []string{"1"},
		},
		"a lone rank keeps libtorch's thread count": {
			Config{Ranks: 1}, `echo ${OMP_NUM_THREADS-unset}`, []string{"unset"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := runScript(t, tc.config, tc.script)
			require.NoError(t, r.err)
			assert.ElementsMatch(t, tc.want, lines(r.stdout))
		})
	}
}

func TestBadConfig(t *testing.T) {
	ok := []string{"true"}
	notAProgram := filepath.Join(t.TempDir(), "data")
	require.NoError(t, os.WriteFile(notAProgram, []byte{1, 2, 3}, 0o755))
	for want, c := range map[string]Config{
		"no command":        {Ranks: 1},
		"0 ranks":           {Command: ok},
		"-1 nodes":          {Command: ok, Ranks: 1, Nodes: -1},
		"node rank 2":       {Command: ok, Ranks: 1, Nodes: 2, NodeRank: 2},
		"master address":    {Command: ok, Ranks: 1, Nodes: 2},
		"port 70000":        {Command: ok, Ranks: 1, MasterPort: 70000},
		"restart -1 times":  {Command: ok, Ranks: 1, MaxRestarts: -1},
		"-1s is negative":   {Command: ok, Ranks: 1, Grace: -time.Second},
		"no-such-program":   {Command: []string{"no-such-program"}, Ranks: 1},
		"starting rank 0":   {Command: []string{notAProgram}, Ranks: 2},
		"making the log fo": {Command: ok, Ranks: 1, LogDir: filepath.Join(notAProgram, "logs")},
	} {
		t.Run(want, func(t *testing.T) { assert.ErrorContains(t, Run(t.Context(), c), want) })
	}
}

func TestRankThatCannotStartEndsTheOthers(t *testing.T) {
	logs := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(logs, "rank-1.log"), 0o755))
	assert.ErrorContains(t, runScript(t, Config{Ranks: 2, LogDir: logs}, "sleep 600").err, "starting rank 1")
}

func TestFirstFailure(t *testing.T) {
	for name, tc := range map[string]struct {
		scripts    []string
		rank, code int
		ending     string
	}{
		"while a peer waits": {
			[]string{"sleep 600", "echo bad batch >&2; exit 7"}, 1, 7, "[rank 1] bad batch",
		},
		"while a peer ignores SIGTERM": {
			[]string{"trap '' TERM; mark deaf; sleep 600", "await deaf; exit 7"}, 1, 7, "exited with code 7",
		},
		"while a peer is suspended": {
			[]string{"await asleep; blame 1; exit 1", "mark asleep; kill -STOP $$; sleep 600"}, 0, 1, "because of rank 1",
		},
		"whose echo exits first": {
			[]string{"await deaf; blame 1; die 1", "trap '' TERM; mark deaf; await_death; echo cause >&2; exit 7"},
			1, 7, "[rank 1] cause",
		},
		"at the end of a chain of blame": {
			[]string{
				"await 1; await 2; blame 1; die 1",
				"trap '' TERM; mark 1; await_death; blame 2; exit 1",
				"trap '' TERM; mark 2; await_death; exit 9",
			},
			2, 9, "exited with code 9",
		},
		"when ranks blame each other": {
			[]string{"trap '' TERM; mark deaf; await_death; blame 1; exit 3", "await deaf; blame 0; die 4"},
			1, 4, "because of rank 0",
		},
		"whose echo only prints that it is one": {
			[]string{
				"await deaf; echo 'gallop: this rank cannot go on because of rank 1' >&2; die 1",
				"trap '' TERM; mark deaf; await_death; exit 7",
			},
			0, 1, "code 1; from its standard error:\n[rank 0] gallop: this rank cannot go on because of rank 1",
		},
		"that blames no rank of the job": {
			[]string{"blame 1; exit 3"}, 0, 3, "exited with code 3",
		},
		"by a signal": {
			[]string{"sleep 600", "kill -KILL $$"}, 1, 137, "SIGKILL, perhaps for lack of memory",
		},
		"with a long log": {
			[]string{"seq 5000 >&2; exit 1"}, 0, 1, "[rank 0] 4999\n[rank 0] 5000",
		},
		"with a Go crash report": {
			[]string{"{ seq 100; echo 'panic: boom'; seq 500; } >&2; exit 2"}, 0, 2, "[rank 0] 48\n[rank 0] 49",
		},
		"after a progress bar": {
			[]string{`printf '1%%\r2%%\rlost' >&2; exit 1`}, 0, 1, "error:\n[rank 0] lost",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			script := "case $RANK in "
			for i, s := range tc.scripts {
				script += fmt.Sprintf("%d) %s;; ", i, s)
			}
			err := runScript(t, Config{Ranks: len(tc.scripts)}, script+"esac").err
			failure, ok := errors.AsType[*Error](err)
			require.True(t, ok, "got %v", err)
			assert.Equal(t, tc.rank, failure.Rank)
			assert.Equal(t, tc.code, failure.Code)
			assert.True(t, strings.HasSuffix(err.Error(), tc.ending), "got %v", err)
		})
	}
}

func TestSuspendedLastRankIsEnded(t *testing.T) {
	r := runScript(t, Config{Ranks: 2, Grace: 100 * time.Millisecond}, `[ $RANK = 0 ] || kill -STOP $$`)
	require.ErrorContains(t, r.err, "stayed suspended")
	assert.ErrorContains(t, r.err, "rank 1")
}

func TestRestarts(t *testing.T) {
	const script = `[ $RANK = 0 ] && exit; echo $TORCHELASTIC_RESTART_COUNT; [ $TORCHELASTIC_RESTART_COUNT = 2 ] || exit 5`
	for _, tc := range []struct {
		max    int
		stdout string
		fails  bool
	}{{0, "0\n", true}, {1, "0\n1\n", true}, {5, "0\n1\n2\n", false}} {
		t.Run(strconv.Itoa(tc.max), func(t *testing.T) {
			r := runScript(t, Config{Ranks: 2, MaxRestarts: tc.max}, script)
			assert.Equal(t, tc.fails, r.err != nil, "got %v", r.err)
			assert.Equal(t, tc.stdout, r.stdout)
			assert.Equal(t, len(lines(tc.stdout))-1, strings.Count(r.stderr, "exited with code 5; restart"))
		})
	}
}

func TestOutput(t *testing.T) {
	t.Run("lines stay whole", func(t *testing.T) {
		r := runScript(t, Config{Ranks: 2}, `printf "a$RANK"; mark $RANK; await 0; await 1; printf 'b\nunfinished'`)
		require.NoError(t, r.err)
		assert.ElementsMatch(t, []string{"a0b", "a1b", "unfinished", "unfinished"}, lines(r.stdout))
		assert.Empty(t, r.stderr)
	})
	t.Run("nothing is lost", func(t *testing.T) {
		r := runScript(t, Config{Ranks: 2}, `seq 100000`)
		require.NoError(t, r.err)
		assert.Equal(t, 200000, strings.Count(r.stdout, "\n"))
		assert.Equal(t, 2*588895, len(r.stdout))
	})
	t.Run("prefixed", func(t *testing.T) {
		r := runScript(t, Config{Ranks: 2, Prefix: true}, `printf 'a\nb\n'; echo c >&2`)
		require.NoError(t, r.err)
		assert.ElementsMatch(t, []string{"[rank 0] a", "[rank 0] b", "[rank 1] a", "[rank 1] b"}, lines(r.stdout))
		assert.ElementsMatch(t, []string{"[rank 0] c", "[rank 1] c"}, lines(r.stderr))
	})
	t.Run("in files", func(t *testing.T) {
		logs := filepath.Join(t.TempDir(), "new")
		r := runScript(t, Config{Ranks: 2, LogDir: logs}, `echo out$RANK; echo err$RANK >&2; exit $RANK`)
		assert.ErrorContains(t, r.err, "[rank 1] err1")
		assert.Equal(t, "out0\n", r.stdout)
		log, err := os.ReadFile(filepath.Join(logs, "rank-1.log"))
		require.NoError(t, err)
		assert.ElementsMatch(t, []string{"out1", "err1"}, lines(string(log)))
	})
}

func TestLeftoverProcessesAreEnded(t *testing.T) {
	r := runScript(t, Config{Ranks: 1}, `sleep 600 & echo $!; sleep 600 >/dev/null 2>&1 & echo $!`)
	require.NoError(t, r.err)
	require.Len(t, lines(r.stdout), 2)
	for _, pid := range lines(r.stdout) {
		awaitState(t, pid, gone)
	}
}

type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) { f(p); return len(p), nil }

func TestCancelledContextRequestsAStop(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	err := Run(ctx, Config{
		Command: []string{"sh", "-c", "echo ready; exec sleep 600"},
		Ranks:   1, MaxRestarts: 3,
		Stdout: writerFunc(func([]byte) { cancel() }), Stderr: new(bytes.Buffer),
	})
	require.ErrorIs(t, err, context.Canceled)
	assert.ErrorContains(t, err, "SIGTERM")
}

func TestReservedPortIsRankZerosToUse(t *testing.T) {
	port, release, err := reservePort()
	require.NoError(t, err)
	defer release()
	listener, err := net.Listen("tcp", net.JoinHostPort(loopback, strconv.Itoa(port)))
	require.NoError(t, err)
	assert.NoError(t, listener.Close())
}
