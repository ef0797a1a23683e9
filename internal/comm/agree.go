package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// Agree returns an error on every rank if any passes one: its own, or else the lowest rank's. On the
// way, an error keeps its text, and the first of kinds that it is.
func (g *Group) Agree(ctx context.Context, mine error, kinds ...error) error {
	if g.Size() == 1 {
		return mine
	}
	type outcome struct {
		Text string
		Kind int
	}
	var sent outcome
	if mine != nil {
		sent.Text = fmt.Sprintf("on rank %d: %v", g.WorldRanks()[g.Rank()], mine)
		sent.Kind = slices.IndexFunc(kinds, func(kind error) bool { return errors.Is(mine, kind) })
	}
	all, err := AllGatherValues(ctx, g, sent)
	if mine != nil {
		return mine
	}
	for _, o := range all {
		if o.Text != "" && o.Kind >= 0 {
			return &peerError{o.Text, kinds[o.Kind]}
		} else if o.Text != "" {
			return &peerError{text: o.Text}
		}
	}
	return err
}

type peerError struct {
	text string
	kind error
}

func (e *peerError) Error() string { return e.text }
func (e *peerError) Unwrap() error { return e.kind }
