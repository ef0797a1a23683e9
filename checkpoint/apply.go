package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// apply makes the program's parts what a checkpoint has.
func (l *loader) apply(ctx context.Context, f *found, loaded map[string]torch.State) error {
	g, m, names, state := l.group, *f.Manifest, l.names, l.state
	if err := agree(ctx, g, checkStages(m, names, state, g.Size())); err != nil {
		return err
	}
	if growParts(state, f, loaded) {
		return part.ErrGrown
	}
	given := hyperparametersOf(names, state)
	undo, err := l.origins.setTrainable(m, names, state, g.Rank())
	if err = agree(ctx, g, err); err == nil {
		err = addGroups(ctx, g, m, names, state)
	}
	if err == nil {
		err = l.loadParts(ctx, f, loaded)
	}
	if err != nil {
		undo()
		return err
	}
	for _, name := range names {
		if f.InPlace[name] == nil {
			continue
		}
		if err := l.fill(ctx, f, name); err != nil {
			return err
		}
	}
	if m.Health == nil && g.Rank() == 0 {
		warnOfFrozen(names, state, l.config.Logger)
	}
	l.origins.inherit(m, names, state, g.Rank(), l.config.Logger)
	for _, h := range given {
		origin := l.origins.of(h.name, state[h.name])
		err = errors.Join(err, attempt.Do(func() error { return h.reconcile(m, origin, g.Rank(), l.config) }))
	}
	return agree(ctx, g, err)
}

// growParts has the same outcome on every rank.
func growParts(state State, f *found, loaded map[string]torch.State) (grown bool) {
	for name, p := range state {
		if managed, ok := p.(*part.Managed); ok && managed.Grow != nil {
			keys := slices.Collect(maps.Keys(loaded[name].Tensors))
			if x := f.InPlace[name]; x != nil {
				keys = x.keys()
			}
			grown = managed.Grow(keys) || grown
		}
	}
	return grown
}

func checkStages(m manifest, names []string, state State, size int) error {
	for _, name := range names {
		if managed, ok := state[name].(*part.Managed); ok && managed.Stage && m.WorldSize != size {
			return part.OtherRanks(m.Location, m.WorldSize, size)
		}
	}
	return nil
}

// loadParts loads or rehearses every part, or none. The ranks go part by part together, as a part may communicate.
func (l *loader) loadParts(ctx context.Context, f *found, loaded map[string]torch.State) error {
	g, info, names := l.group, f.Manifest.Info, l.names
	var restores []func() error
	for _, name := range names {
		var restore func() error
		var err error
		if x := f.InPlace[name]; x != nil {
			err = agree(ctx, g, attempt.Do(func() (err error) {
				restore, err = rehearse(l.state[name], x, loaded[name].Values, l.divided[name])
				return err
			}))
		} else {
			restore, err = loadCopy(ctx, g, name, stateful(l.state[name]), loaded[name], info.Parts[name].PerRank)
		}
		if restore != nil {
			restores = append(restores, restore)
		}
		if err != nil {
			err = fmt.Errorf("loading %q from %s: %w%s", name, info.Location, err, adviceOn(err))
			for i, restore := range slices.Backward(restores) {
				if undo := attempt.Do(restore); undo != nil {
					err = errors.Join(err, fmt.Errorf("and %q could not be put back: %w", names[i], undo))
				}
			}
			return err
		}
		for _, t := range loaded[name].Tensors {
			t.Free()
		}
	}
	return nil
}

// adviceOn is for the failure to load a part whose files are whole.
func adviceOn(err error) string {
	if errors.Is(err, dist.ErrRankLost) || errors.Is(err, dist.ErrTimeout) || errors.Is(err, context.Canceled) {
		return ""
	}
	return "\nIf that checkpoint is of another model or program, give this run another folder"
}

// loadCopy returns how to undo the load, if it has begun it.
func loadCopy(ctx context.Context, g *dist.Group, name string, p Stateful, state torch.State, savedPerRank bool) (func() error, error) {
	restore, err := snapshot(name, p)
	if err := agree(ctx, g, err); err != nil {
		return nil, err
	}
	return restore, agree(ctx, g, loadPart(p, state, savedPerRank, g.Rank()))
}

func loadPart(p Stateful, state torch.State, savedPerRank bool, rank int) (err error) {
	managed, _ := p.(*part.Managed)
	switch {
	case savedPerRank && isPerRank(p):
		if state, err = stateOfRank(state, rank); err != nil {
			return err
		}
	case savedPerRank, isPerRank(p) && (managed == nil || !managed.MayBeShared):
		return fmt.Errorf("it was saved with PerRank %t, and is now %t", savedPerRank, !savedPerRank)
	}
	return attempt.Do(func() error { return p.LoadState(state) })
}
