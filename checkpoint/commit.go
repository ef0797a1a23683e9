package checkpoint

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"
)

// commit writes a checkpoint into a slot of its own, and then prunes. It runs on rank 0.
func (s *Store) commit(ctx context.Context, m manifest, parts map[string]saved) error {
	if err := s.lock.Check(ctx); err != nil {
		return err
	}
	c, err := readCatalog(ctx, s.folder)
	if err != nil {
		return err
	}
	next := slot{m.Step, 1}
	if i := slices.IndexFunc(c.committed, func(old slot) bool { return old.step == m.Step }); i >= 0 {
		next.attempt = c.committed[i].attempt + 1
		if old, err := readManifest(ctx, s.folder, c.committed[i].dir()); err == nil && m.Score == nil && !s.bad[c.committed[i].dir()] {
			m.Score = old.Score
		}
	}
	if m.Health.Poisoned != "" { // which must never be the best
		m.Score = nil
	}
	if err := c.clear(ctx, s.folder); err != nil { // which must not cost the run this checkpoint
		s.config.Logger.Warn("could not remove what earlier saves left", "error", err)
		for slices.Contains(c.abandoned, next) {
			next.attempt++
		}
	}
	if err := s.stage(ctx, next, m, parts); err != nil {
		// Give the space back, as a full disk is the likeliest cause. The next save tries again.
		cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
		defer cancel()
		if s.lock.Check(cleanup) == nil {
			_ = erase(cleanup, s.folder, next)
		}
		return err
	}
	delete(s.bad, next.dir())
	// A job that took over just before the manifest was written has cleared away the other files.
	err = s.lock.Check(ctx)
	if errors.Is(err, ErrInUse) {
		return err
	}
	if err == nil {
		err = errors.Join(s.folder.Remove(ctx, next.dir()+markerSuffix), s.prune(ctx, next, m, c.committed))
	}
	if err != nil { // the checkpoint is safe, so the run goes on
		s.config.Logger.Warn("could not remove old checkpoints", "error", err)
	}
	return nil
}

func (s *Store) stage(ctx context.Context, next slot, m manifest, parts map[string]saved) error {
	if err := mark(ctx, s.folder, next); err != nil {
		return err
	}
	m.Parts = map[string]Part{}
	for _, name := range slices.Sorted(maps.Keys(parts)) {
		part, err := writePart(ctx, s.folder, next.dir(), name, parts[name])
		if err != nil {
			return err
		}
		m.Parts[name] = part
	}
	if err := s.lock.Check(ctx); err != nil {
		return err
	}
	return writeManifest(ctx, s.folder, next.dir(), m)
}
