package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gallop-ml/gallop/internal/comm/monitor"
	"github.com/gallop-ml/gallop/internal/launch"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	groupStatus     = native.NewFunc("dist.status")
	groupUncompared = native.NewFunc("dist.uncompared")
	groupDepart     = native.NewFunc("dist.depart")
	groupAbort      = native.NewFunc("dist.abort")
	groupClose      = native.NewFunc("dist.close")
)

// member is a group's state in this process. Native code runs the operations; this type learns of
// whatever should end them, ends them, and says why.
type member struct {
	config Config
	job    Job
	ranks  []int // in the whole job, by rank in the group
	rank   int

	// Set while joining.
	store     *store
	name      string // of the group's part of the store
	hub       *monitor.Hub
	link      atomic.Pointer[monitor.Link]
	object    atomic.Pointer[native.Object]
	transport string
	device    torch.Device
	onNCCL    bool

	failure  atomic.Pointer[failure]
	alive    context.Context // ends when failure is set
	end      context.CancelFunc
	formed   chan struct{}         // closed when roster is set
	deserted chan struct{}         // closed at the first departure
	told     atomic.Bool           // the program knows of the failure
	lost     atomic.Pointer[error] // why calls on NCCL were undone at the close, if it does not
	watching sync.WaitGroup
	closing  sync.Once
	closed   atomic.Bool

	mu         sync.Mutex
	roster     []monitor.Member
	departures []departure // oldest first
	subgroups  []*member
}

type departure struct {
	monitor.Status
	when time.Time
}

func newMember(config Config, job Job, ranks []int) *member {
	m := &member{
		config: config, job: job, device: config.Device, ranks: ranks, rank: slices.Index(ranks, job.Rank),
		formed: make(chan struct{}), deserted: make(chan struct{}),
	}
	m.alive, m.end = context.WithCancel(context.Background())
	return m
}

// The faults of csrc/src/dist_communicator.h.
const (
	noFault = iota
	aborted
	mismatched
	transportFailed
)

// status is Status of csrc/src/dist_communicator.h.
type status struct {
	fault             int
	reason            string
	started, finished int
	call              string
	peer              int
	waited            time.Duration
	number            int
}

func (m *member) status() status {
	v, err := groupStatus.Try(m.object.Load())
	if err != nil { // still joining, or closed
		return status{peer: nobody}
	}
	return status{
		fault: v.Int(0), reason: v.String(1), started: v.Int(2), finished: v.Int(3), call: v.String(4), peer: v.Int(5),
		waited: time.Duration(v.Float(6) * float64(time.Second)), number: v.Int(7),
	}
}

func (m *member) uncompared() map[int]string {
	v, _ := groupUncompared.Try(m.object.Load()) // none while joining, or once closed
	calls := map[int]string{}
	for pair := range slices.Chunk(v, 2) {
		calls[pair.Int(0)] = pair.String(1)
	}
	return calls
}

// wait runs f, failing the group if ctx ends meanwhile. An error that comes of the group's failure
// is replaced by that failure.
func (m *member) wait(ctx context.Context, call string, f func() error) error {
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, func() { m.giveUp(contextError(ctx)) })()
	}
	err := f()
	if err == nil {
		return nil
	}
	if failure := m.explain(); failure != nil {
		m.told.Store(true)
		return fmt.Errorf("dist: %s: %w", call, failure)
	}
	return err
}

// contextError is the error of a context that has ended, with its cause if that says more.
func contextError(ctx context.Context) error {
	if cause := context.Cause(ctx); !errors.Is(cause, ctx.Err()) {
		return fmt.Errorf("%w: %w", ctx.Err(), cause)
	}
	return context.Cause(ctx)
}

// explain returns the group's failure, if it has one, working it out if native code met it first.
func (m *member) explain() *failure {
	s := m.status()
	if f := m.failure.Load(); f != nil {
		return f
	}
	switch s.fault {
	case mismatched:
		m.fail(mismatch(s.reason))
	case aborted:
		m.giveUp(errors.New(s.reason))
	case transportFailed:
		// A transport only knows that a connection closed. The reason is on its way.
		if m.link.Load() != nil {
			select {
			case <-m.alive.Done():
			case <-m.deserted:
			case <-time.After(2 * time.Second):
			}
		}
		if d, ok := m.departureBehind(s); ok {
			m.fail(m.loss(d.Status))
		} else {
			m.fail(m.brokenTransport(s))
		}
	}
	return m.failure.Load()
}

func (m *member) brokenTransport(s status) *failure {
	text := fmt.Sprintf("%s failed on rank %d: %s", s.call, m.job.Rank, firstLine(s.reason))
	if peer := m.onlyPeer(s); peer != nobody && m.link.Load() == nil {
		return &failure{ErrRankLost, fmt.Sprintf("lost rank %d: %s", peer, text), peer}
	}
	return &failure{ErrRankLost, text, nobody}
}

// onlyPeer returns the world rank of the one other rank in an operation, or nobody.
func (m *member) onlyPeer(s status) int {
	switch {
	case s.peer != nobody:
		return m.ranks[s.peer]
	case len(m.ranks) == 2:
		return m.ranks[1-m.rank]
	}
	return nobody
}

// departureBehind returns the departure that keeps an operation from completing, if there is one.
// A rank that left after its part in it is none.
func (m *member) departureBehind(s status) (departure, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range m.departures {
		if d.Rank == s.peer || s.peer == nobody && (d.State != monitor.Left || d.Calls < max(1, s.started)) {
			return d, true
		}
	}
	return departure{}, false
}

func (m *member) loss(d monitor.Status) *failure {
	text := m.describe(d.Rank) + " died: its process was killed or ended without closing the group"
	switch d.State {
	case monitor.Left:
		text = m.describe(d.Rank) + " has closed the group: its program failed or finished early"
	case monitor.Unreachable:
		text = "lost contact with " + m.describe(d.Rank) + ": the network is cut or its host is down"
	}
	return &failure{ErrRankLost, text, m.ranks[d.Rank]}
}

// describe names a member so that a person can find its process.
func (m *member) describe(rank int) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.roster == nil {
		return fmt.Sprintf("rank %d", m.ranks[rank])
	}
	return fmt.Sprintf("rank %d (pid %d on %s)", m.ranks[rank], m.roster[rank].PID, m.roster[rank].Host)
}

// fail ends the group, here and on the other ranks, unless it has ended already.
func (m *member) fail(f *failure) { m.failAs(f, f) }

// giveUp fails the group for a reason of this rank's own.
func (m *member) giveUp(cause error) {
	m.failAs(&failure{cause, cause.Error(), nobody},
		&failure{ErrRankLost, fmt.Sprintf("%s gave up: %v", m.describe(m.rank), cause), m.job.Rank})
}

// failAs fails the group with one failure here and another, if there is one, for the other ranks.
func (m *member) failAs(here, there *failure) {
	// Once a caller can see the failure it may close the group or exit, so the others hear first.
	m.mu.Lock()
	first := m.failure.Load() == nil
	if first {
		if link := m.link.Load(); link != nil && there != nil {
			link.Fail(monitor.Failure{Kind: slices.Index(sharedKinds, there.kind), Text: there.text, Blame: there.blame})
		}
		if here.blame != m.job.Rank {
			launch.Blame(here.blame)
		}
		m.failure.Store(here)
		m.end()
	}
	m.mu.Unlock()
	if first {
		_, _ = groupAbort.Try(m.object.Load(), here.text) // without an object, nothing is waiting
	}
}

func (m *member) handler() monitor.Handler {
	return monitor.Handler{
		Formed: func(roster []monitor.Member, err error) {
			if err != nil {
				m.failAs(&failure{ErrMismatch, err.Error(), nobody}, nil)
				return
			}
			m.mu.Lock()
			m.roster = roster
			m.mu.Unlock()
			close(m.formed)
		},
		Gone: m.gone,
		Failed: func(f monitor.Failure) {
			kind := sharedKinds[min(max(f.Kind, 0), len(sharedKinds)-1)]
			m.failAs(&failure{kind, f.Text, f.Blame}, nil)
		},
		Progress: func() monitor.Status {
			s := m.status()
			return monitor.Status{Calls: s.started, Doing: s.call, Uncompared: m.uncompared()}
		},
	}
}

// gone notes a departure. That alone is no failure: the rank may have done all that was needed of
// it, while the others are still finishing the last call.
func (m *member) gone(d monitor.Status) {
	if d.State == monitor.Unreachable {
		m.failAs(m.loss(d), nil)
		return
	}
	m.mu.Lock()
	if m.departures = append(m.departures, departure{d, time.Now()}); len(m.departures) == 1 {
		close(m.deserted)
	}
	m.mu.Unlock()
	_, _ = groupDepart.Try(m.object.Load(), d.Calls) // joining sees m.deserted instead
}

func (m *member) close() {
	m.closing.Do(func() {
		m.flush()
		m.closed.Store(true)
		m.mu.Lock()
		m.failure.Store(&failure{ErrClosed, ErrClosed.Error(), nobody})
		m.end()
		m.mu.Unlock()
		m.watching.Wait()

		// The others hear why before they see a connection close.
		if link := m.link.Load(); link != nil {
			link.Leave(m.status().finished)
		}
		if m.hub != nil {
			m.hub.Close()
		}
		_, _ = groupClose.Try(m.object.Load()) // an error here leaves nothing more to do
		m.object.Load().Free()
		m.store.close()
	})
}
