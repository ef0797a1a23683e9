package checkpoint

import (
	"context"
	"errors"
	"slices"
)

// prune removes those of the older checkpoints, given newest first, that the newest makes needless.
// A damaged one never counts as kept, and goes when a whole one of its age would.
func (s *Store) prune(ctx context.Context, newest slot, info Info, older []slot) error {
	best, bestScore := newest, info.Score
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
		if old == best {
			continue
		}
		if err := mark(ctx, s.folder, old); err != nil {
			return err
		}
		if err := erase(ctx, s.folder, old); err != nil {
			return err
		}
	}
	return nil
}
