package comm

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync"

	"github.com/gallop-ml/gallop/internal/comm/monitor"
)

// invitation is what a group's first member hands to the others.
type invitation struct {
	Session string // random; admits to the hub and names the group's part of the store
	Port    int    // the hub's
	Segment segmentAddress
}

// joining is a member's state while its group forms.
type joining struct {
	segment  *os.File // nil if this member has no shared memory
	noMemory error
}

// joinedAsPyTorch holds the addresses of stores where this process has used PyTorch's fixed keys.
var joinedAsPyTorch sync.Map

// findJob meets the other ranks of the whole job.
//
// The store may be an earlier attempt's, full of old keys, and the ranks have no common count of
// attempts. So each rank posts a random word, and trusts only the answer to that word.
func (m *member) findJob(ctx context.Context, j *joining) error {
	m.store = &store{host: m.job.MasterAddr, port: m.job.MasterPort}
	if m.store.host == "localhost" || m.job.oneHost() && !isLoopback(m.store.host) && !m.job.agentStore && !m.config.asPyTorch() {
		m.store.host = loopback
	}
	if _, again := joinedAsPyTorch.Load(m.store.address()); again && m.config.asPyTorch() {
		return fmt.Errorf("this process has already joined at %s with checks off, and cannot tell that store from a new one; set another MASTER_PORT, or turn checks on", m.store.address())
	}
	if m.rank == 0 && !m.job.agentStore {
		if err := m.store.serve(); err != nil {
			return err
		}
	}
	switch {
	case m.config.asPyTorch():
		m.name = "0"
		return m.store.connect(ctx, &m.job.WorldSize, m.config.libraryTimeout())
	case m.rank == 0:
		return m.invite(ctx, j)
	}

	word := rand.Text()
	var answer string
	posted := false
	var unreachable error
	err := poll(ctx, func() (bool, error) {
		var err error
		if !posted {
			if unreachable = m.store.connect(ctx, nil, m.config.libraryTimeout()); unreachable != nil {
				return false, unreachable
			}
			err = m.store.set(ctx, helloKey(m.rank), word)
		}
		if err == nil {
			answer, err = m.store.peek(ctx, welcomeKey(word))
		}
		posted = err == nil // if not, it was the store of a group that rank 0 has closed since
		return answer != "", nil
	})
	if unreachable != nil {
		return unreachable
	}
	if err != nil {
		return fmt.Errorf("rank 0 has not arrived at %s, or expects no rank %d, or another process claims that rank", m.store.address(), m.rank)
	}
	var inv invitation
	if err := json.Unmarshal([]byte(answer), &inv); err != nil {
		return fmt.Errorf("reading rank 0's invitation: %w", err)
	}
	host := m.store.host
	if m.job.oneHost() {
		host = loopback
	}
	return m.accept(ctx, j, host, inv)
}

func helloKey(rank int) string      { return "gallop/hello/" + strconv.Itoa(rank) }
func welcomeKey(word string) string { return "gallop/welcome/" + word }

// invite answers every rank's word until all have reached the hub.
func (m *member) invite(ctx context.Context, j *joining) error {
	if err := m.store.connect(ctx, nil, m.config.libraryTimeout()); err != nil {
		return err
	}
	inv, err := m.host(j)
	if err != nil {
		return err
	}
	if err := m.accept(ctx, j, loopback, inv); err != nil {
		return err
	}
	answer, err := json.Marshal(inv)
	if err != nil {
		return err
	}
	answered := map[string]bool{"": true}
	return poll(ctx, func() (bool, error) {
		absent := m.hub.Absent()
		for _, rank := range absent {
			word, err := m.store.peek(ctx, helloKey(rank))
			if err == nil && !answered[word] {
				answered[word] = true
				err = m.store.set(ctx, welcomeKey(word), string(answer))
			}
			if err != nil {
				return false, err
			}
		}
		return len(absent) == 0, nil
	})
}

// host makes what the first member provides: the hub and the shared memory.
func (m *member) host(j *joining) (invitation, error) {
	inv := invitation{Session: rand.Text()}
	bind := ""
	if m.job.oneHost() {
		bind = loopback
	}
	hub, err := monitor.Listen(bind, inv.Session, m.config.settings(len(m.ranks)), len(m.ranks), m.config.networkPatience())
	if err != nil {
		return inv, err
	}
	m.hub, inv.Port = hub, hub.Port()
	if m.config.Backend == Auto {
		size, err := segmentSize.Try(len(m.ranks))
		if err != nil {
			return inv, err
		}
		j.segment, inv.Segment, j.noMemory = createSegment(inv.Session, size.Int(0))
	}
	return inv, nil
}

// accept opens the shared memory, which succeeds only on the first member's host, and reports to
// the hub there.
func (m *member) accept(ctx context.Context, j *joining, host string, inv invitation) error {
	m.name = inv.Session
	if m.rank != 0 && m.config.Backend == Auto {
		j.segment, j.noMemory = openSegment(inv.Session, inv.Segment)
	}
	me := monitor.Member{Rank: m.rank, PID: os.Getpid(), Settings: m.config.settings(len(m.ranks))}
	me.Host, _ = os.Hostname() // it only labels messages and counts neighbours
	if j.noMemory != nil {
		me.NoMemory = j.noMemory.Error()
	}
	address := net.JoinHostPort(host, strconv.Itoa(inv.Port))
	link, err := monitor.Dial(ctx, address, inv.Session, me, m.config.networkPatience(), m.handler())
	if err != nil {
		return fmt.Errorf("cannot reach rank %d, which has failed or is behind a firewall that admits only MASTER_PORT: %w", m.ranks[0], err)
	}
	m.link.Store(link)
	return nil
}
