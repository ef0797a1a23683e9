package checkpoint

import (
	"context"
	"errors"
	"slices"

	"github.com/gallop-ml/gallop/internal/finite"
)

// prune removes those of the older checkpoints, given newest first, that the newest makes needless.
// A damaged one never counts as kept, and goes when a whole one of its age would.
func (s *Store) prune(ctx context.Context, newest slot, m manifest, older []slot) error {
	sound, err := s.lastSound(ctx, m, older)
	if err != nil {
		return err
	}
	best, bestScore := newest, m.Score
	kept, lastStep := 1, newest.step
	var needless []slot
	for _, old := range older {
		if old.step > newest.step { // damaged, or the run would have resumed from it
			continue
		}
		if old.step == lastStep { // saved again since
			needless = append(needless, old)
			continue
		}
		full := s.config.Keep > 0 && kept >= s.config.Keep
		if full {
			needless = append(needless, old)
		}
		if s.config.Keep == 0 || s.bad[old.dir()] {
			continue
		}
		oldInfo, err := readManifest(ctx, s.folder, old.dir())
		if errors.Is(err, ErrDamaged) {
			continue
		} else if err != nil {
			return err
		}
		lastStep = old.step
		if !full {
			kept++
		}
		score := oldInfo.Score
		if s.config.KeepBest != 0 && score != nil && (bestScore == nil || float64(s.config.KeepBest)*(*score-*bestScore) > 0) {
			best, bestScore = old, score
		}
	}
	for _, old := range slices.Backward(needless) {
		if old == best || slices.Contains(sound, old) {
			continue
		}
		if err := mark(ctx, s.folder, old, ""); err != nil {
			return err
		}
		if err := erase(ctx, s.folder, old, false); err != nil {
			return err
		}
	}
	return nil
}

// lastSound returns the older checkpoints that must stay because the newest is not sound: the latest
// that is, and any after it whose manifests do not say.
func (s *Store) lastSound(ctx context.Context, newest manifest, older []slot) (sound []slot, err error) {
	if *newest.Health == (finite.Verdict{}) {
		return nil, nil
	}
	for _, old := range older {
		m, err := readManifest(ctx, s.folder, old.dir())
		switch {
		case s.bad[old.dir()] || errors.Is(err, ErrDamaged):
		case err != nil:
			return nil, err
		case m.Health == nil:
			sound = append(sound, old)
		case *m.Health == finite.Verdict{}:
			return append(sound, old), nil
		}
	}
	return sound, nil
}
