package checkpoint

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/torch/dist"
)

// commitTogether is commit for a checkpoint of which every rank of g writes a part.
func (s *Store) commitTogether(ctx context.Context, g *dist.Group, m manifest, parts map[string]saved) error {
	var err error
	begun := false
	if g.Rank() == 0 {
		err = attempt.Do(func() error {
			return s.commit(ctx, m, parts, func(to target) ([]written, error) {
				begun = true
				return s.writeShards(ctx, g, to, parts)
			})
		})
	}
	if !begun { // the others learn the target here, or that there is none
		_, shardsErr := s.writeShards(ctx, g, target{}, parts)
		err = cmp.Or(err, shardsErr)
	}
	return agree(ctx, g, err)
}

// shardWriter has all ranks write their files.
type shardWriter func(target) ([]written, error)

// commit writes a checkpoint into a slot of its own, and then prunes. It runs on rank 0. writeShards is nil
// if no part is sharded.
func (s *Store) commit(ctx context.Context, m manifest, parts map[string]saved, writeShards shardWriter) error {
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
	if err := s.stage(ctx, next, m, parts, writeShards); err != nil {
		// Give the space back, as a full disk is the likeliest cause. The next save tries again.
		cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
		defer cancel()
		if s.lock.Check(cleanup) == nil {
			_ = erase(cleanup, s.folder, next, writeShards != nil) // after a rank is lost, others may still be writing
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

func (s *Store) stage(ctx context.Context, next slot, m manifest, parts map[string]saved, writeShards shardWriter) error {
	token := rand.Text()
	if err := mark(ctx, s.folder, next, token); err != nil {
		return err
	}
	m.Parts = map[string]Part{}
	m.Sharded = map[string]*index{}
	m.Blocks = map[string][]byte{}
	if writeShards != nil {
		all, err := writeShards(target{next.dir(), token})
		if err != nil {
			return err
		}
		m.record(parts, all)
	}
	for _, name := range slices.Sorted(maps.Keys(parts)) {
		part, sums, err := writePart(ctx, s.folder, next.dir(), name, parts[name])
		if err != nil {
			return err
		}
		m.Parts[name] = part
		if part.Tensors != nil {
			m.Blocks[name+tensorsSuffix] = sums
		}
	}
	if err := s.lock.Check(ctx); err != nil {
		return err
	}
	return writeManifest(ctx, s.folder, next.dir(), m)
}
