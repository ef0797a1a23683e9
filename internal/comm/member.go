package comm

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gallop-ml/gallop/internal/comm/monitor"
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

// member is a group's state in this process. The shim runs the operations; this type learns of
// whatever should end them, ends them, and says why. It goes one way: joining, working, perhaps
// failed, closed.
type member struct {
	config Config
	job    Job
	ranks  []int // in the whole job, by rank in the group
	rank   int

	// Set while joining.
	store     *store
	name      string // the prefix of the group's keys in the store
	hub       *monitor.Hub
	link      atomic.Pointer[monitor.Link]
	object    atomic.Pointer[native.Object]
	transport string
	device    torch.Device
	onNCCL    bool

	subgroupCalls atomic.Int64

	failure  atomic.Pointer[failure]
	alive    context.Context // ends when failure is set
	end      context.CancelFunc
	formed   chan struct{}         // closed when roster is set
	departed chan struct{}         // closed at the first departure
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
		formed: make(chan struct{}), departed: make(chan struct{}),
	}
	m.alive, m.end = context.WithCancel(context.Background())
	return m
}

// status is Status of csrc/src/dist/communicator.h.
type status struct {
	fault             int
	reason            string
	started, finished int // counts of collectives

	// About the operation that failed, or else has run longest.
	call   string // empty if there is none
	peer   int    // its other rank, or nobody for a collective
	waited time.Duration
	number int // its place among the collectives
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

// uncompared returns, by their numbers, the calls that this rank has begun without seeing the others'
// headers.
func (m *member) uncompared() map[int]string {
	v, _ := groupUncompared.Try(m.object.Load()) // none while joining, or once closed
	calls := map[int]string{}
	for pair := range slices.Chunk(v, 2) {
		calls[pair.Int(0)] = pair.String(1)
	}
	return calls
}

// handler takes the monitor's news.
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
	m.departures = append(m.departures, departure{d, time.Now()})
	if len(m.departures) == 1 {
		close(m.departed)
	}
	m.mu.Unlock()
	_, _ = groupDepart.Try(m.object.Load(), d.Calls) // joining sees m.departed instead
}

// close stops the watchdog first, so that it does not take the closing for a fault.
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
