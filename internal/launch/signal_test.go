package launch

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestMain lets the test binary stand in for a rank that blames others, or for a launcher, which
// tests can then signal and kill.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "-blame" {
		blameAndExit(os.Args[2:])
	}
	script := os.Getenv("LAUNCH_TEST_SCRIPT")
	if script == "" {
		os.Exit(m.Run())
	}
	grace, _ := time.ParseDuration(os.Getenv("LAUNCH_TEST_GRACE"))
	err := Run(context.Background(), Config{Command: []string{"sh", "-c", prelude + script}, Ranks: 2, Grace: grace, MaxRestarts: 1})
	if failure, ok := errors.AsType[*Error](err); ok {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(failure.Code)
	} else if err != nil {
		panic(err)
	}
}

func launcherCommand(t *testing.T, grace, script string, wrapper ...string) (cmd *exec.Cmd, dir string) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	dir = t.TempDir()
	command := slices.Concat(wrapper, os.Args[:1])
	cmd = exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Env = append(os.Environ(), "DIR="+dir, "LAUNCH_TEST_SCRIPT="+script, "LAUNCH_TEST_GRACE="+grace)
	return cmd, dir
}

// A launcher is a process with two ranks, each of which has printed a process id.
type launcher struct {
	*exec.Cmd
	dir    string
	pids   []string
	pipe   io.Closer
	output *bufio.Reader
}

func startLauncher(t *testing.T, grace, script string, wrapper ...string) *launcher {
	cmd, dir := launcherCommand(t, grace, script, wrapper...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	pipe, err := cmd.StdoutPipe()
	require.NoError(t, err)
	cmd.Stderr = cmd.Stdout
	require.NoError(t, cmd.Start())
	l := &launcher{Cmd: cmd, dir: dir, pipe: pipe, output: bufio.NewReader(pipe)}
	l.pids = []string{l.line(t), l.line(t)}
	return l
}

func (l *launcher) line(t *testing.T) string {
	line, err := l.output.ReadString('\n')
	require.NoError(t, err)
	return strings.TrimSpace(line)
}

func (l *launcher) signalGroup(t *testing.T, s syscall.Signal) {
	require.NoError(t, syscall.Kill(-l.Process.Pid, s))
}

func (l *launcher) finish() (code int, output string) {
	rest, _ := io.ReadAll(l.output)
	_ = l.Wait()
	return l.ProcessState.ExitCode(), string(rest)
}

func gone(state string) bool      { return state == "" || state[0] == 'Z' }
func suspended(state string) bool { return strings.HasPrefix(state, "T") }

func awaitState(t *testing.T, pid string, want func(string) bool) {
	t.Helper()
	require.Eventually(t, func() bool {
		state, err := exec.Command("ps", "-o", "stat=", "-p", pid).Output()
		return !errors.Is(err, exec.ErrNotFound) && want(strings.TrimSpace(string(state)))
	}, 30*time.Second, 20*time.Millisecond, "process %s", pid)
}

const (
	idle  = `echo $$; while :; do sleep 0.05; done`
	saver = `trap 'sleep 0.2; : >"$DIR/saved$RANK"; exit 0' TERM INT; ` + idle
	deaf  = `trap '' TERM INT; ` + idle
)

func (l *launcher) assertSaved(t *testing.T) {
	assert.FileExists(t, filepath.Join(l.dir, "saved0"))
	assert.FileExists(t, filepath.Join(l.dir, "saved1"))
}

func TestStopRequestLetsRanksSave(t *testing.T) {
	// Under nohup the launcher would inherit an ignored SIGHUP. A handled one is reset by exec.
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(hangups)

	for _, s := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP} {
		t.Run(s.String(), func(t *testing.T) {
			l := startLauncher(t, "1m", saver)
			l.signalGroup(t, s)
			code, output := l.finish()
			assert.Zero(t, code, output)
			l.assertSaved(t)
		})
	}
	t.Run("twice", func(t *testing.T) {
		l := startLauncher(t, "1m", saver)
		l.signalGroup(t, syscall.SIGTERM)
		l.line(t)
		l.signalGroup(t, syscall.SIGTERM)
		code, output := l.finish()
		assert.Zero(t, code, output)
		l.assertSaved(t)
	})
	t.Run("with nobody reading", func(t *testing.T) {
		l := startLauncher(t, "1m", saver)
		require.NoError(t, l.pipe.Close())
		l.signalGroup(t, syscall.SIGINT)
		code, _ := l.finish()
		assert.Zero(t, code)
		l.assertSaved(t)
	})
	t.Run("slowly, behind a wrapper that dies of it", func(t *testing.T) {
		l := startLauncher(t, "1m", "("+strings.Replace(saver, "0.2", "3.5", 1)+"); exit 1")
		l.signalGroup(t, syscall.SIGTERM)
		_, output := l.finish()
		assert.NotContains(t, output, "restart")
		l.assertSaved(t)
	})
}

func TestHangupIsIgnoredUnderNohup(t *testing.T) {
	l := startLauncher(t, "200ms", deaf, "nohup")
	l.signalGroup(t, syscall.SIGHUP)
	l.signalGroup(t, syscall.SIGTERM)
	code, output := l.finish()
	assert.Equal(t, 128+int(syscall.SIGTERM), code, "the first request to stop gives the code: %s", output)
}

func TestRanksThatWillNotStopAreKilled(t *testing.T) {
	for _, tc := range []struct {
		grace   string
		signals []syscall.Signal
		code    int
		want    string
	}{
		{"200ms", []syscall.Signal{syscall.SIGTERM}, 143, "still running 200ms after"},
		{"1h", []syscall.Signal{syscall.SIGINT, syscall.SIGINT}, 130, "interrupted a second time"},
	} {
		t.Run(tc.want, func(t *testing.T) {
			l := startLauncher(t, tc.grace, deaf)
			for i, s := range tc.signals {
				l.signalGroup(t, s)
				if i == 0 {
					assert.Contains(t, l.line(t), "asked the ranks to stop")
				}
			}
			code, output := l.finish()
			assert.Equal(t, tc.code, code)
			assert.Contains(t, output, tc.want)
			for _, pid := range l.pids {
				awaitState(t, pid, gone)
			}
		})
	}
}

func TestRanksDieWithTheLauncher(t *testing.T) {
	for name, script := range map[string]string{
		"directly started": deaf,
		"behind a wrapper": `sleep 600 & echo $!; wait`,
	} {
		t.Run(name, func(t *testing.T) {
			l := startLauncher(t, "1m", script)
			l.signalGroup(t, syscall.SIGKILL)
			l.finish()
			for _, pid := range l.pids {
				awaitState(t, pid, gone)
			}
		})
	}
}

func TestJobControlReachesTheRanks(t *testing.T) {
	l := startLauncher(t, "1m", `echo $$; exec sleep 600`)
	all := []string{l.pids[0], l.pids[1], fmt.Sprint(l.Process.Pid)}
	l.signalGroup(t, syscall.SIGTSTP)
	for _, pid := range all {
		awaitState(t, pid, suspended)
	}
	l.signalGroup(t, syscall.SIGCONT)
	for _, pid := range all {
		awaitState(t, pid, func(state string) bool { return !suspended(state) && !gone(state) })
	}
	l.signalGroup(t, syscall.SIGTERM)
	code, _ := l.finish()
	assert.Equal(t, 143, code)
}

func TestProgressBarOnATerminal(t *testing.T) {
	cmd, dir := launcherCommand(t, "1m", `
		if [ $RANK = 1 ]; then await drawn; [ -t 2 ] || echo warning >&2; exit; fi
		[ -t 2 ] && printf "\r10%%\r20%% of $(stty size <&2)" >&2
		await redrawn; printf '\rdone\n' >&2`)
	screen, err := pty.StartWithSize(cmd, &pty.Winsize{Rows: 30, Cols: 99})
	require.NoError(t, err)
	defer screen.Close()
	expect := func(want, thenMark string) {
		got := make([]byte, len(want))
		_, err := io.ReadFull(screen, got)
		require.NoError(t, err)
		require.Equal(t, want, string(got))
		require.NoError(t, os.WriteFile(filepath.Join(dir, thenMark), nil, 0o644))
	}
	expect("20% of 30 99", "drawn")
	expect(eraseLine+"warning\r\n20% of 30 99", "redrawn")
	expect("\rdone\r\n", "finished")
	assert.NoError(t, cmd.Wait())
}
