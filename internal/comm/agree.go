package comm

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
)

// ErrDiffer is what [Group.Agree] wraps when the ranks' facts are not the same.
var ErrDiffer = errors.New("the ranks differ")

// Fact is something that must be the same on every rank. It is phrased to fit "rank 1 has Subject"
// and "Subject is Value on rank 1". A subject that says it all, such as "step 6", needs no value.
type Fact struct{ Subject, Value string }

// Agree returns an error on every rank if any passes a problem, or facts other than the first rank's.
// The group stays usable.
//
// A rank gets its own problem back, or else the lowest rank's, which keeps its text and the first of
// kinds that it is. Otherwise the error shows the first fact that differs. Only a digest of the facts
// travels, so ranks that agree make one small exchange.
func (g *Group) Agree(ctx context.Context, facts []Fact, problem error, kinds ...error) error {
	if g.Size() == 1 && len(facts) == 0 {
		return problem
	}
	g = g.For(cmp.Or(g.purpose, "comparing the ranks")) // it is never a user's own call
	type summary struct {
		Digest  [sha256.Size]byte
		Problem string
		Kind    int // in kinds, or -1
	}
	mine := summary{Digest: sha256.Sum256(fmt.Appendf(nil, "%q", facts))}
	if problem != nil {
		mine.Problem = fmt.Sprintf("on rank %d: %v", g.m.job.Rank, problem)
		mine.Kind = slices.IndexFunc(kinds, func(kind error) bool { return errors.Is(problem, kind) })
	}
	all, err := AllGatherValues(ctx, g, mine)
	if problem != nil {
		return problem
	}
	if err != nil {
		return err
	}
	for _, theirs := range all {
		if theirs.Problem != "" {
			peer := &peerError{text: theirs.Problem}
			if 0 <= theirs.Kind && theirs.Kind < len(kinds) {
				peer.kind = kinds[theirs.Kind]
			}
			return peer
		}
	}

	odd := slices.IndexFunc(all, func(s summary) bool { return s.Digest != all[0].Digest })
	if odd < 0 {
		return nil
	}
	if g.Rank() != 0 && g.Rank() != odd {
		facts = nil // a model has thousands, and two lists are enough
	}
	lists, err := AllGatherValues(ctx, g, facts)
	if err != nil {
		return err
	}
	return fmt.Errorf("%w: %s", ErrDiffer, difference(lists[0], lists[odd], g.m.ranks[0], g.m.ranks[odd]))
}

// peerError is another rank's problem.
type peerError struct {
	text string
	kind error
}

func (e *peerError) Error() string { return e.text }
func (e *peerError) Unwrap() error { return e.kind }

// difference describes the first way in which two unequal lists differ.
func difference(a, b []Fact, rankA, rankB int) string {
	at := 0
	for at < min(len(a), len(b)) && a[at] == b[at] {
		at++
	}
	extra := func(list, other []Fact) bool {
		return at < len(list) && (at == len(other) || !slices.ContainsFunc(other, func(f Fact) bool { return f.Subject == list[at].Subject }))
	}
	switch onlyA, onlyB := extra(a, b), extra(b, a); {
	case onlyA && !onlyB:
		return fmt.Sprintf("rank %d has %s but rank %d does not", rankA, a[at].Subject, rankB)
	case onlyB && !onlyA:
		return fmt.Sprintf("rank %d has %s but rank %d does not", rankB, b[at].Subject, rankA)
	case a[at].Subject != b[at].Subject:
		return fmt.Sprintf("rank %d has %s where rank %d has %s", rankA, a[at].Subject, rankB, b[at].Subject)
	}
	return fmt.Sprintf("%s is %s on rank %d but %s on rank %d", a[at].Subject, a[at].Value, rankA, b[at].Value, rankB)
}
