package checkpoint

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/finite"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// backgroundLimit ends a background save whose storage has stopped answering.
const backgroundLimit = 2 * time.Hour

// Save writes a checkpoint of the state after step updates, and then prunes older ones. The score is
// for [KeepBest], and NaN means none. Whatever goes wrong, the earlier checkpoints stay as they were.
// A state that has turned non-finite on any rank is refused with [ErrNonFinite].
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
	parts, err := s.capture(ctx, names, state)
	if err != nil {
		return err
	}
	m, err := s.describe(ctx, info, names, state, parts)
	if err != nil {
		return err
	}
	if err := s.admit(*m.Health); err != nil {
		return err
	}
	if err := s.gather(ctx, names, parts); err != nil {
		return err
	}
	sharded, err := s.divide(ctx, names, state, parts)
	if err != nil {
		return err
	}
	if s.group.Rank() == 0 || sharded {
		err = attempt.Do(func() error { return s.write(ctx, m, parts, sharded) })
	}
	return agree(ctx, s.group, err)
}

// capture returns this rank's state of each part.
func (s *Store) capture(ctx context.Context, names []string, state State) (map[string]saved, error) {
	parts := map[string]saved{}
	var first error
	for _, name := range names { // all of them, as State may be a collective call
		part := stateful(state[name])
		captured, err := capture(name, part)
		parts[name] = saved{State: captured, perRank: isPerRank(part), declared: declaredNames(part)}
		if first == nil {
			first = err
		}
	}
	// The state is sound only if every rank's NCCL calls have succeeded, those of State included.
	if first == nil {
		first = s.group.Synchronize(ctx)
	}
	return parts, agree(ctx, s.group, first)
}

// describe returns a manifest without its files, in which the ranks agree on the state's health. Each
// looks at its own tensors, on their devices.
func (s *Store) describe(ctx context.Context, info Info, names []string, state State, parts map[string]saved) (manifest, error) {
	var mine struct {
		Findings finite.Findings
		Changes  map[string]changes
	}
	err := torch.Try(func() {
		if info.Step == 0 {
			s.origins.observe(names, state)
		}
		for _, name := range names {
			origin := s.origins.of(name, state[name])
			origin.Settle()
			mine.Findings = append(mine.Findings, origin.Watch.Check(name, parts[name].Tensors)...)
		}
		mine.Changes = s.origins.changesOf(names, state)
	})
	if err := agree(ctx, s.group, err); err != nil {
		return manifest{}, err
	}
	maps.DeleteFunc(mine.Changes, func(name string, _ changes) bool { return s.group.Rank() != 0 && !parts[name].perRank })
	all, err := dist.AllGatherValues(ctx, s.group, mine)
	m := manifest{Info: info, Changes: map[string][]changes{}}
	var findings finite.Findings
	for rank, theirs := range all {
		for _, finding := range theirs.Findings {
			finding.Rank = rank
			findings = append(findings, finding)
		}
		for name, c := range theirs.Changes {
			if !parts[name].perRank {
				m.Changes[name] = []changes{c}
				continue
			}
			if m.Changes[name] == nil {
				m.Changes[name] = make([]changes, len(all))
			}
			m.Changes[name][rank] = c
		}
	}
	m.Health = new(findings.Verdict())
	return m, err
}

// gather brings every rank's state of the per-rank parts to rank 0.
func (s *Store) gather(ctx context.Context, names []string, parts map[string]saved) error {
	for _, name := range names {
		if parts[name].perRank {
			all, err := gatherRanks(ctx, s.group, parts[name].State)
			if err != nil {
				return fmt.Errorf("the state of %q: %w", name, err)
			}
			parts[name] = saved{State: all, perRank: true}
		}
	}
	return nil
}

// divide plans the shards of the parts that ranks divide, and reports whether there are any.
func (s *Store) divide(ctx context.Context, names []string, state State, parts map[string]saved) (sharded bool, err error) {
	divided, err := agreeOnDivided(ctx, s.group, names, func(name string) bool {
		for _, share := range sharesOf(state[name], parts[name].Tensors) {
			if share.Placement != nil {
				return !parts[name].perRank
			}
		}
		return false
	})
	for _, name := range names {
		if err != nil || !divided[name] {
			continue
		}
		sharded = true
		part := parts[name]
		if part.shards, err = planShards(ctx, s.group, name, state[name], part); err != nil {
			err = fmt.Errorf("the state of %q: %w", name, err)
		}
		part.Tensors = nil
		parts[name] = part
	}
	return sharded, err
}

// agreeOnDivided returns the parts that are divided on any rank.
func agreeOnDivided(ctx context.Context, g *dist.Group, names []string, isDivided func(name string) bool) (map[string]bool, error) {
	flags := make([]float64, len(names))
	for i, name := range names {
		_ = torch.Try(func() { // what is wrong with a part is reported where it is used
			if isDivided(name) {
				flags[i] = 1
			}
		})
	}
	err := g.AllReduceFloats(ctx, flags, dist.Max)
	divided := map[string]bool{}
	for i, name := range names {
		divided[name] = flags[i] != 0
	}
	return divided, err
}

// write runs on every rank if any part is sharded, and otherwise on rank 0.
func (s *Store) write(ctx context.Context, m manifest, parts map[string]saved, sharded bool) error {
	group := s.group
	commit := func(ctx context.Context) error {
		if sharded {
			return s.commitTogether(ctx, group, m, parts)
		}
		return s.commit(ctx, m, parts, nil)
	}
	if !s.config.InBackground {
		return commit(ctx)
	}
	var copies []*torch.Tensor
	err := torch.Try(func() { copies = s.copyTensors(parts) })
	if sharded {
		group, err = s.backgroundGroup(ctx, err)
	}
	if err != nil {
		return err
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
		if err := attempt.InScope(func() error { return commit(ctx) }); err != nil {
			j.err = fmt.Errorf("the background save of step %d failed: %w", m.Step, err)
		}
		for _, t := range copies {
			t.Free()
		}
	}()
	return nil
}

// copyTensors replaces the tensors that this rank will write by copies in main memory, and returns those.
func (s *Store) copyTensors(parts map[string]saved) (copies []*torch.Tensor) {
	replace := func(tensors map[string]*torch.Tensor) {
		maps.Copy(tensors, clone(torch.State{Tensors: tensors}).Tensors)
		copies = slices.AppendSeq(copies, maps.Values(tensors))
	}
	for name, part := range parts {
		if s.group.Rank() == 0 {
			part.Tensors = maps.Clone(part.Tensors)
			part.Values = slices.Clone(part.Values)
			replace(part.Tensors)
			parts[name] = part
		}
		if part.shards != nil {
			for _, file := range part.shards.files {
				replace(file.tensors)
			}
		}
	}
	return copies
}

// backgroundGroup returns problem, or any other rank's, first.
func (s *Store) backgroundGroup(ctx context.Context, problem error) (*dist.Group, error) {
	if err := agree(ctx, s.group, problem); err != nil {
		return nil, err
	}
	if s.background == nil {
		all := make([]int, s.group.Size())
		for rank := range all {
			all[rank] = rank
		}
		group, err := s.group.Subgroup(ctx, all)
		if err != nil {
			return nil, err
		}
		s.background = group
	}
	return forCheckpoints(s.background), nil
}
