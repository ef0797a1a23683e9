package launch

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// closing is a wrapper that passes on only the three standard descriptors.
const closing = `"${GALLOP_TEST_PYTHON:-python3}" -c 'import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))'`

func needWrapper(t *testing.T, wrapper string) {
	output, err := exec.Command("sh", "-c", wrapper+" true").CombinedOutput()
	require.NoError(t, err, "this test needs a system that can run %s: %s", wrapper, output)
}

func TestBlameGetsThroughWrappers(t *testing.T) {
	const container = "unshare --map-root-user --net --ipc --mount --pid --fork"
	for name, tc := range map[string]struct{ wrapper, want string }{
		"env":                        {"env", "2"},
		"a script that redirects":    {`sh -c 'exec 3>&2 4>&2 5>&2 6>&2 7>&2 8>&2 9>&2 2>/dev/null; "$@"' -`, "2"},
		"Python's subprocess":        {closing, "2"},
		"namespaces":                 {container, "2"},
		"Python, in a user's own":    {"unshare --map-root-user " + closing, "2"},
		"Python, in another network": {container + " " + closing, ""},
	} {
		t.Run(name, func(t *testing.T) {
			needWrapper(t, tc.wrapper)
			assert.Equal(t, tc.want, blamed(t, firstOfFour, tc.wrapper+` "$TEST_BINARY" -blame 2`))
		})
	}
}

func TestBlameOfARankThatIsKilledAtOnceCounts(t *testing.T) {
	for _, wrapper := range []string{"env", "env GALLOP_CHANNEL=-1,${GALLOP_CHANNEL#*,}"} { // by each way in
		for range 20 {
			r := runScript(t, firstOfFour, "exec "+wrapper+` "$TEST_BINARY" -blame 2 kill`)
			require.ErrorContains(t, r.err, "SIGKILL, perhaps for lack of memory because of rank 2")
		}
	}
}

func testChannel(t *testing.T) (c *channel, inherited *os.File) {
	c, inherited, err := openChannel()
	require.NoError(t, err)
	t.Cleanup(func() { inherited.Close() })
	t.Setenv(channelVariable, c.address.String())
	return c, inherited
}

func dial(t *testing.T, c *channel) net.Conn {
	conn, err := net.Dial("unix", c.address.name)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

// heard ends a channel that nobody has read yet, and returns the blames that it still gives.
func heard(t *testing.T, c *channel) (peers []int) {
	c.end()
	var mu sync.Mutex
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.serve(func(m message) {
			mu.Lock()
			defer mu.Unlock()
			if m.Blame != nil {
				peers = append(peers, *m.Blame)
			}
		})
	}()
	select {
	case <-done:
	case <-time.After(time.Minute):
		t.Fatal("the channel did not end")
	}
	return peers
}

func TestChannelGivesAllThatWasSentBeforeItsEnd(t *testing.T) {
	c, inherited := testChannel(t)
	send(message{Blame: new(1)})
	require.NoError(t, inherited.Close())
	send(message{Blame: new(2)})
	const many = maxMessage // which take several reads
	_, err := dial(t, c).Write([]byte(strings.Repeat(`{"blame":3}`+"\n", many)))
	require.NoError(t, err)
	peers := heard(t, c)
	assert.Len(t, peers, 2+many)
	assert.Subset(t, peers, []int{1, 2, 3})

	_, err = net.Dial("unix", c.address.name)
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
}

func TestChannelOutlastsGarbageAndSilence(t *testing.T) {
	c, _ := testChannel(t) // the inherited connection stays open and silent
	dial(t, c)
	for _, text := range []string{
		`{"blame":1`,
		"\x00\xff\n" + `{"blame":"1"}` + "\n" + `{"from_a_later_version":{}}` + "\nnull\n" + `{"blame":2}` + "\n",
		strings.Repeat("x", 3*maxMessage+1) + "\n" + `{"blame":3}` + "\n",
	} {
		_, err := dial(t, c).Write([]byte(text))
		require.NoError(t, err)
	}
	var flood sync.WaitGroup
	defer flood.Wait()
	endless := dial(t, c)
	flood.Go(func() {
		for err := error(nil); err == nil; {
			_, err = endless.Write([]byte("{}\n"))
		}
	})
	assert.ElementsMatch(t, []int{2, 3}, heard(t, c))
}

func TestSendingDoesNotWaitForTheLauncher(t *testing.T) {
	c, _ := testChannel(t)
	const count = 3 * maxBacklog // more than both ways in can hold
	for range count {
		send(message{Blame: new(1)})
	}
	peers := heard(t, c)
	assert.NotEmpty(t, peers)
	assert.Less(t, len(peers), count)
}

func TestChannelRefusesAnotherUser(t *testing.T) {
	const nobody = 65534
	blames := func(sender *syscall.Credential) []int {
		c, inherited := testChannel(t)
		require.NoError(t, inherited.Close())
		cmd := exec.Command("/proc/self/exe", "-blame", "1") // the binary's folder is closed to others
		cmd.Dir = "/"
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: sender}
		require.NoError(t, cmd.Run())
		return heard(t, c)
	}
	assert.Equal(t, []int{1}, blames(nil))

	if os.Geteuid() == 0 {
		assert.Nil(t, blames(&syscall.Credential{Uid: nobody}))
		return
	}
	// Only root can change the sender's user, so the launcher takes itself for another instead.
	launcherUser = func() int { return os.Geteuid() + 1 }
	defer func() { launcherUser = os.Geteuid }()
	assert.Nil(t, blames(nil))
}

func TestChannelNeedsAndLeavesNoFile(t *testing.T) {
	long := filepath.Join(t.TempDir(), strings.Repeat("x", 200))
	require.NoError(t, os.Mkdir(long, 0o700))
	t.Setenv("TMPDIR", long)
	l := startLauncher(t, "1m", `echo "$GALLOP_CHANNEL"; exec sleep 600`)
	to, ok := parseAddress(l.pids[0])
	require.True(t, ok)
	conn, err := net.Dial("unix", to.name)
	require.NoError(t, err)
	conn.Close()

	l.signalGroup(t, syscall.SIGKILL)
	l.finish()
	left, err := os.ReadDir(long)
	require.NoError(t, err)
	assert.Empty(t, left)
	_, err = net.Dial("unix", to.name)
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
}

func TestRunLeavesNoSocketOpen(t *testing.T) {
	sockets := func() (count int) {
		open, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		for _, fd := range open {
			if target, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", fd.Name())); strings.HasPrefix(target, "socket:") {
				count++
			}
		}
		return count
	}
	notAProgram := filepath.Join(t.TempDir(), "data")
	require.NoError(t, os.WriteFile(notAProgram, []byte{1, 2, 3}, 0o755))
	before := sockets()
	require.ErrorContains(t, Run(t.Context(), Config{Command: []string{notAProgram}, Ranks: 1}), "starting rank 0")
	require.Error(t, runScript(t, Config{Ranks: 2, MaxRestarts: 2}, "exit 1").err)
	assert.Equal(t, before, sockets())
}
