package monitor

import (
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// peer is a member whose news arrives as text.
type peer struct {
	*Link
	news chan string
}

func start(t *testing.T, size int) (*Hub, string) {
	hub, err := Listen("127.0.0.1", "session", "settings", size, time.Minute)
	require.NoError(t, err)
	t.Cleanup(hub.Close)
	return hub, fmt.Sprint("127.0.0.1:", hub.Port())
}

func dial(t *testing.T, address, session string, rank int) peer {
	news := make(chan string, 16)
	link, err := Dial(t.Context(), address, session, Member{Rank: rank, Settings: "settings"}, time.Minute, Handler{
		Formed:   func(roster []Member, err error) { news <- fmt.Sprint("formed ", len(roster), " ", err) },
		Gone:     func(s Status) { news <- fmt.Sprint("gone ", s) },
		Failed:   func(f Failure) { news <- fmt.Sprint("failed ", f.Rank, " ", f.Text) },
		Progress: func() Status { return Status{Calls: 10 + rank, Doing: "call"} },
	})
	require.NoError(t, err)
	t.Cleanup(func() { link.Leave(0) })
	return peer{link, news}
}

func (p peer) hears(t *testing.T, want ...any) {
	t.Helper()
	select {
	case got := <-p.news:
		assert.Contains(t, got, fmt.Sprint(want...))
	case <-time.After(time.Minute):
		t.Fatal("no news")
	}
}

func TestNewsArrivesInOrder(t *testing.T) {
	_, address := start(t, 3)
	peers := []peer{dial(t, address, "session", 0), dial(t, address, "session", 1), dial(t, address, "session", 2)}
	for _, p := range peers {
		p.hears(t, "formed 3 <nil>")
	}
	peers[1].Fail(Failure{Text: "first"})
	peers[1].Fail(Failure{Text: "second"})
	peers[1].Leave(4)
	peers[2].hears(t, "failed 1 first")
	peers[2].hears(t, "gone ", Status{Rank: 1, State: Left, Calls: 4})
	peers[2].conn.Close()
	peers[0].hears(t, "failed 1 first")
	peers[0].hears(t, "gone ", Status{Rank: 1, State: Left, Calls: 4})
	peers[0].hears(t, "gone ", Status{Rank: 2, State: Died})
}

func TestStrangersAndDoublesTakeNoPlace(t *testing.T) {
	hub, address := start(t, 2)
	first := dial(t, address, "session", 0)
	require.Eventually(t, func() bool { return len(hub.Absent()) == 1 }, time.Minute, time.Millisecond)

	noise, err := net.Dial("tcp", address)
	require.NoError(t, err)
	defer noise.Close()
	fmt.Fprint(noise, "GET / HTTP/1.1\r\n\r\n")
	dial(t, address, "another session", 1).hears(t, "gone")
	dial(t, address, "session", 0).hears(t, "no free place for rank 0")
	dial(t, address, "session", 2).hears(t, "no free place for rank 2")
	assert.Equal(t, []int{1}, hub.Absent())
	assert.Equal(t, []Status{{Rank: 0, State: Running, Calls: 10, Doing: "call"}, {Rank: 1, State: Absent}}, first.Ask(t.Context()))

	dial(t, address, "session", 1)
	first.hears(t, "formed 2 <nil>")
}

func TestAReportKeepsOnlyTheFirstCallsThatDiffer(t *testing.T) {
	report := []Status{
		{Uncompared: map[int]string{3: "a", 4: "b", 5: "c"}}, {}, {Uncompared: map[int]string{2: "z", 3: "a", 4: "x", 5: "y"}},
	}
	keepFirstDifference(report)
	assert.Equal(t, []Status{{Uncompared: map[int]string{4: "b"}}, {}, {Uncompared: map[int]string{4: "x"}}}, report)

	report = []Status{{Uncompared: map[int]string{3: "a", 4: "b"}}, {Uncompared: map[int]string{3: "a"}}}
	keepFirstDifference(report)
	assert.Equal(t, make([]Status, 2), report, "a member that is only behind")
}
