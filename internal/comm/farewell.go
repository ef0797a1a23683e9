package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gallop-ml/gallop/internal/comm/monitor"
)

// How long rank 0 waits for the others' last words, and how long they wait for its verdict.
const (
	judgePatience   = 30 * time.Second
	verdictPatience = 2 * time.Second
)

// Farewell lets rank 0 judge every rank's last words before the group closes, and returns its verdict.
// It is no collective, since ranks may finish hours apart: one that finishes well before rank 0 leaves
// its words in the store and gets no verdict. judge gets those that came in time, by rank.
//
// Nothing here fails the group. A group has one farewell.
func Farewell[T any](g *Group, words T, judge func(map[int]T) error) error {
	m := g.m
	if m.store == nil || m.failure.Load() != nil {
		return nil
	}
	if m.rank != 0 {
		return m.leaveWords(encode(words))
	}
	heard := map[int]T{}
	for rank, encoded := range m.collectWords() {
		if theirs, err := decode[T](encoded); err == nil {
			heard[rank] = theirs
		}
	}
	verdict := judge(heard)
	text := "-" // the store has no empty values
	if verdict != nil {
		text += verdict.Error()
	}
	// This process may serve the store, so it stays until the others have done with it.
	ctx, cancel := context.WithTimeout(m.alive, verdictPatience)
	defer cancel()
	if m.store.set(ctx, m.farewellKey("verdict", 0), text) == nil {
		for rank := range heard {
			m.awaitKey(ctx, "done", rank, nil)
		}
	}
	return verdict
}

func (m *member) farewellKey(kind string, rank int) string {
	return fmt.Sprintf("gallop/farewell/%s/%s/%d", m.name, kind, rank)
}

func (m *member) leaveWords(words []byte) error {
	ctx, cancel := context.WithTimeout(m.alive, 2*verdictPatience)
	defer cancel()
	if m.hasDeparted(0) || m.store.set(ctx, m.farewellKey("words", m.rank), string(words)) != nil {
		return nil
	}
	waiting, stop := context.WithTimeout(ctx, verdictPatience)
	defer stop()
	verdict := m.awaitKey(waiting, "verdict", 0, nil)
	if !m.hasDeparted(0) {
		_ = m.store.set(ctx, m.farewellKey("done", m.rank), "-") // rank 0 only waits a little longer
	}
	if len(verdict) > 1 {
		return errors.New(verdict[1:])
	}
	return nil
}

func (m *member) collectWords() map[int]string {
	patience := min(judgePatience, m.config.Timeout)
	if m.link.Load() == nil { // nothing would tell of a rank that has gone, or is waiting for this one
		patience = verdictPatience
	}
	ctx, cancel := context.WithTimeout(m.alive, patience)
	defer cancel()
	asked := time.Now()
	giveUp := func() bool {
		if time.Since(asked) < 250*time.Millisecond {
			return false
		}
		asked = time.Now()
		if m.isAwaited(ctx) {
			cancel()
		}
		return ctx.Err() != nil
	}
	words := map[int]string{}
	for rank := 1; rank < len(m.ranks); rank++ {
		if theirs := m.awaitKey(ctx, "words", rank, giveUp); theirs != "" {
			words[rank] = theirs
		}
	}
	return words
}

// awaitKey returns what a rank puts under a key, or "" if it has gone or the wait ends first.
func (m *member) awaitKey(ctx context.Context, kind string, rank int, giveUp func() bool) (value string) {
	_ = poll(ctx, func() (done bool, err error) {
		gone := m.hasDeparted(rank)
		if ctx.Err() != nil || gone && rank == 0 { // and its store with it
			return true, nil
		}
		value, err = m.store.peek(ctx, m.farewellKey(kind, rank))
		return value != "" || gone || giveUp != nil && giveUp(), err
	})
	return value
}

func (m *member) hasDeparted(rank int) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.ContainsFunc(m.departures, func(d departure) bool { return d.Rank == rank })
}

// IsAwaited reports whether another rank has begun a collective that this one has not.
func (g *Group) IsAwaited(ctx context.Context) bool { return g.m.isAwaited(ctx) }

func (m *member) isAwaited(ctx context.Context) bool {
	link := m.link.Load()
	if link == nil {
		return false
	}
	started := m.status().started
	return slices.ContainsFunc(link.Ask(ctx), func(s monitor.Status) bool { return s.State == monitor.Running && s.Calls > started })
}
