package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/torch"
)

// backgroundLimit ends a background save whose storage has stopped answering.
const backgroundLimit = 2 * time.Hour

// Save writes a checkpoint of the state after step updates, and then prunes older ones. The score is
// for [KeepBest], and NaN means none. Whatever goes wrong, the earlier checkpoints stay as they were.
//
// If the folder held checkpoints when it was opened, Save refuses until [Store.Resume] has been
// called, so that a new run cannot prune an old one's.
func (s *Store) Save(ctx context.Context, step int, state State, score float64) error {
	info := Info{Step: step, WorldSize: s.group.Size(), SavedAt: time.Now().UTC().Truncate(time.Second)}
	if !math.IsNaN(score) {
		info.Score = new(min(max(score, -math.MaxFloat64), math.MaxFloat64)) // JSON has no infinity
	}
	if err := attempt.InScope(func() error { return s.save(ctx, info, state) }); err != nil {
		return fmt.Errorf("saving a checkpoint of step %d: %w", step, err)
	}
	s.lastStep = step
	s.lastTime = time.Now()
	return nil
}

func (s *Store) save(ctx context.Context, info Info, state State) error {
	names, err := state.names()
	switch {
	case err != nil:
	case s.closed:
		return fmt.Errorf("the checkpoints at %s are closed", s.location)
	case info.Step < s.lastStep:
		err = fmt.Errorf("%s has step %d already, which a resumed run would take instead", s.location, s.lastStep)
	case s.foreign:
		err = fmt.Errorf("%s holds another run's checkpoints: resume from them first, or choose another folder", s.location)
	default:
		err = s.finish(ctx)
	}
	if err = agree(ctx, s.group, err, comm.Fact{Subject: fmt.Sprintf("step %d with %q", info.Step, names)}); err != nil {
		return err
	}
	parts, err := s.collect(ctx, names, state)
	if err != nil {
		return err
	}
	if s.group.Rank() == 0 {
		err = attempt.Do(func() error { return s.write(ctx, info, parts) })
	}
	return agree(ctx, s.group, err)
}

// collect brings the whole state to rank 0.
func (s *Store) collect(ctx context.Context, names []string, state State) (map[string]saved, error) {
	parts := map[string]saved{}
	var first error
	for _, name := range names { // all of them, as State may be a collective call
		part := stateful(state[name])
		captured, err := capture(name, part)
		parts[name] = saved{captured, isPerRank(part)}
		if first == nil {
			first = err
		}
	}
	// The state is sound only if every rank's NCCL calls have succeeded, those of State included.
	if first == nil {
		first = s.group.Synchronize(ctx)
	}
	if err := agree(ctx, s.group, first); err != nil {
		return nil, err
	}
	for _, name := range names {
		if parts[name].perRank {
			all, err := gatherRanks(ctx, s.group, parts[name].State)
			if err != nil {
				return nil, fmt.Errorf("the state of %q: %w", name, err)
			}
			parts[name] = saved{all, true}
		}
	}
	return parts, nil
}

func (s *Store) write(ctx context.Context, info Info, parts map[string]saved) error {
	if !s.config.InBackground {
		return s.commit(ctx, info, parts)
	}
	var copies []*torch.Tensor
	for name, part := range parts {
		parts[name] = saved{clone(part.State), part.perRank}
		copies = slices.AppendSeq(copies, maps.Values(parts[name].Tensors))
	}
	for _, t := range copies {
		t.Keep()
	}
	j := &job{done: make(chan struct{})}
	s.writing = j
	go func() {
		defer close(j.done)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), backgroundLimit)
		defer cancel()
		if err := attempt.InScope(func() error { return s.commit(ctx, info, parts) }); err != nil {
			j.err = fmt.Errorf("the background save of step %d failed: %w", info.Step, err)
		}
		for _, t := range copies {
			t.Free()
		}
	}()
	return nil
}

// commit runs on rank 0.
func (s *Store) commit(ctx context.Context, info Info, parts map[string]saved) error {
	if err := s.lock.check(ctx); err != nil {
		return err
	}
	c, err := readCatalog(ctx, s.folder)
	if err != nil {
		return err
	}
	next := slot{info.Step, 1}
	if i := slices.IndexFunc(c.committed, func(old slot) bool { return old.step == info.Step }); i >= 0 {
		next.attempt = c.committed[i].attempt + 1
		if old, err := readManifest(ctx, s.folder, c.committed[i].dir()); err == nil && info.Score == nil {
			info.Score = old.Score
		}
	}
	if err := c.clear(ctx, s.folder); err != nil { // which must not cost the run this checkpoint
		s.config.Logger.Warn("could not remove what earlier saves left", "error", err)
		for slices.Contains(c.abandoned, next) {
			next.attempt++
		}
	}
	if err := s.stage(ctx, next, info, parts); err != nil {
		// Give the space back, as a full disk is the likeliest cause. The next save tries again.
		cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
		defer cancel()
		if s.lock.check(cleanup) == nil {
			_ = erase(cleanup, s.folder, next)
		}
		return err
	}
	delete(s.bad, next.dir())
	// A job that took over just before the manifest was written has cleared away the other files.
	err = s.lock.check(ctx)
	if errors.Is(err, ErrInUse) {
		return err
	}
	if err == nil {
		err = errors.Join(s.folder.Remove(ctx, next.dir()+markerSuffix), s.prune(ctx, next, info, c.committed))
	}
	if err != nil { // the checkpoint is safe, so the run goes on
		s.config.Logger.Warn("could not remove old checkpoints", "error", err)
	}
	return nil
}

func (s *Store) stage(ctx context.Context, next slot, info Info, parts map[string]saved) error {
	if err := mark(ctx, s.folder, next); err != nil {
		return err
	}
	info.Parts = map[string]Part{}
	for _, name := range slices.Sorted(maps.Keys(parts)) {
		part, err := writePart(ctx, s.folder, next.dir(), name, parts[name])
		if err != nil {
			return err
		}
		info.Parts[name] = part
	}
	if err := s.lock.check(ctx); err != nil {
		return err
	}
	return writeManifest(ctx, s.folder, next.dir(), info)
}
