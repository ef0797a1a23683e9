package launch

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// blameAndExit is a rank's program. It blames each number in args, and dies at once at a "kill".
func blameAndExit(args []string) {
	for _, arg := range args {
		if arg == "kill" {
			_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		}
		if peer, err := strconv.Atoi(arg); err == nil {
			Blame(peer)
		}
		if arg == "stop" {
			ReportStop()
		}
	}
	syscall.Exit(0) // under the race detector, os.Exit takes a second
}

// firstOfFour is node 0 of a job whose other ranks can be blamed, and need not run.
var firstOfFour = Config{Ranks: 1, Nodes: 4, MasterAddr: loopback}

// blamed runs a script as a rank that then fails, and returns whom the launcher says it blamed, or "".
func blamed(t *testing.T, c Config, script string) string {
	t.Helper()
	r := runScript(t, c, script+" && exit 5")
	var failure *Error
	require.ErrorAs(t, r.err, &failure)
	require.Equal(t, 5, failure.Code, r.stderr)
	assert.Empty(t, r.stdout)
	_, peer, _ := strings.Cut(failure.summary, " because of rank ")
	return peer
}

func TestOnlyTheFirstBlameOfAPeerCounts(t *testing.T) {
	assert.Equal(t, "2", blamed(t, firstOfFour, `"$TEST_BINARY" -blame -1 2 3`))
}

func TestBlameOfAnEarlierAttemptIsForgotten(t *testing.T) {
	assert.Empty(t, blamed(t, Config{Ranks: 2, MaxRestarts: 1}, `
		[ $RANK = 0 ] || exit 0
		if [ $TORCHELASTIC_RESTART_COUNT = 0 ]; then
			echo "$GALLOP_CHANNEL" >"$DIR/old"; blame 1
		else
			export GALLOP_CHANNEL="$(cat "$DIR/old")"; blame 1
		fi`))
}

func TestRankThatCannotReachItsChannelRunsOn(t *testing.T) {
	for name, script := range map[string]string{
		"under an older launcher": `unset GALLOP_CHANNEL; blame 1`,
		"with a garbled address":  `export GALLOP_CHANNEL=1; blame 1`,
		// Descriptor 1 is open, but is something else.
		"with both ways shut": `export GALLOP_CHANNEL="1,${GALLOP_CHANNEL#*,}-gone"; blame 1`,
	} {
		t.Run(name, func(t *testing.T) { assert.Empty(t, blamed(t, firstOfFour, script)) })
	}
}

func TestBlameLeavesAloneASocketThatTookItsNumber(t *testing.T) {
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	require.NoError(t, err)
	defer syscall.Close(pair[0])
	defer syscall.Close(pair[1])
	t.Setenv(channelVariable, address{pair[0], inode(pair[0]) + 1, filepath.Join(t.TempDir(), "gone")}.String())
	send(message{Blame: new(1)})
	_, _, err = syscall.Recvfrom(pair[1], make([]byte, 1), syscall.MSG_DONTWAIT)
	assert.ErrorIs(t, err, syscall.EAGAIN)
}

func TestRanksKeepTheDescriptorsThatTheLauncherWasGiven(t *testing.T) {
	cmd, dir := launcherCommand(t, "1m", `echo $RANK >&3`)
	file, err := os.Create(filepath.Join(dir, "three"))
	require.NoError(t, err)
	defer file.Close()
	cmd.ExtraFiles = []*os.File{file}
	require.NoError(t, cmd.Run())
	written, err := os.ReadFile(file.Name())
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{"0", "1"}, lines(string(written)))
}

func TestLaunchersOnOneHostHearOnlyTheirOwnRanks(t *testing.T) {
	c := firstOfFour
	c.Env = []string{"MEETING=" + t.TempDir()}
	results := make(chan result)
	for peer := 1; peer <= 3; peer++ {
		go func() {
			const script = `DIR=$MEETING; mark %[1]d; await 1; await 2; await 3; blame %[1]d; exit %[1]d`
			results <- runScript(t, c, fmt.Sprintf(script, peer))
		}()
	}
	for range 3 {
		assert.Regexp(t, `code (1 because of rank 1|2 because of rank 2|3 because of rank 3)$`, (<-results).err)
	}
}

func TestRanksThatStop(t *testing.T) {
	for name, tc := range map[string]struct {
		script   string
		attempts int
		want     *Error // its Rank, Code and Stopped
	}{
		"all, one long after the other": {`[ $RANK = 0 ] && sleep 1.5; blame stop; exit 75`, 1, &Error{Rank: 1, Code: 75, Stopped: true}},
		"with a code of 0":              {`blame stop`, 1, nil},
		"while another fails":           {`blame stop; [ $RANK = 0 ] && exit 75; exit 3`, 2, &Error{Rank: 1, Code: 3}},
		"the code alone is a failure":   {`[ $RANK = 0 ] && exec sleep 600; exit 75`, 2, &Error{Rank: 1, Code: 75}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := runScript(t, Config{Ranks: 2, MaxRestarts: 1}, `[ $RANK = 1 ] && echo started; `+tc.script)
			assert.Len(t, lines(r.stdout), tc.attempts)
			if tc.want == nil {
				assert.NoError(t, r.err)
				return
			}
			var got *Error
			require.ErrorAs(t, r.err, &got)
			assert.Equal(t, tc.want, &Error{Rank: got.Rank, Code: got.Code, Stopped: got.Stopped})
		})
	}
}
