package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gallop-ml/gallop/internal/comm/monitor"
	"github.com/gallop-ml/gallop/internal/launch"
	"github.com/gallop-ml/gallop/internal/native"
)

// sharedKinds numbers the kinds that one rank reports to the others.
var sharedKinds = []error{ErrRankLost, ErrTimeout, ErrMismatch}

// nobody stands where there is no rank to name.
const nobody = -1

// failure is why a group stopped working.
type failure struct {
	kind  error
	text  string
	blame int // the rank at fault, in the whole job, so that the launcher can show its output last
}

func (f *failure) Error() string { return f.text }
func (f *failure) Unwrap() error { return f.kind }

func mismatch(calls string) *failure {
	return &failure{ErrMismatch, "the ranks made different calls: " + calls, nobody}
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

// explain returns the group's failure, if it has one. If the shim met it first, it has only a
// symptom, from which this works out the cause and tells the other ranks.
func (m *member) explain() *failure {
	s := m.status()
	if f := m.failure.Load(); f != nil {
		return f
	}
	switch s.fault {
	case native.FaultMismatch:
		m.fail(mismatch(s.reason))
	case native.FaultAborted:
		m.giveUp(errors.New(s.reason))
	case native.FaultTransport:
		// A transport only knows that a connection closed. The reason is on its way.
		if m.link.Load() != nil {
			select {
			case <-m.alive.Done():
			case <-m.departed:
			case <-time.After(2 * time.Second):
			}
		}
		if d, ok := m.blockingDeparture(s); ok {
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

// blockingDeparture returns the departure that keeps an operation from completing, if there is one.
// A rank that closed the group after it had finished this call is in nobody's way.
func (m *member) blockingDeparture(s status) (departure, bool) {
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
