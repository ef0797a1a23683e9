package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"time"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Resume loads the newest whole checkpoint into state, and describes it. If the folder has none at
// all, it only checks that state could be saved, and returns nil. A damaged one is named in a warning
// and passed over, and if all are damaged, that is an error.
//
// The checkpoint must have just the parts that state has. If any part on any rank cannot be loaded,
// every part on every rank is left as it was.
func (s *Store) Resume(ctx context.Context, state State) (*Info, error) {
	if err := s.Wait(ctx); err != nil {
		return nil, err
	}
	info, err := load(ctx, s.group, s.folder, state, func(dir string, err error) {
		s.bad[dir] = true
		s.config.Logger.Warn("passing over a damaged checkpoint", "error", err)
	})
	if err == nil && info == nil { // better now than at the first save, when there is work to lose
		err = attempt.InScope(func() error {
			_, err := s.collect(ctx, slices.Sorted(maps.Keys(state)), state)
			return err
		})
		if errors.Is(err, errNotJSON) { // such as a best loss that starts at infinity
			s.config.Logger.Warn("no checkpoint can be saved until this value changes", "error", err)
			err = nil
		}
	}
	if err != nil {
		return nil, fmt.Errorf("resuming from %s: %w", s.location, err)
	}
	s.foreign = false
	if info != nil {
		s.lastStep = info.Step
		s.lastTime = time.Now()
	}
	return info, nil
}

// Load is [Store.Resume] for a checkpoint, or a folder of them, that this job only reads. It takes no
// lock, and finding nothing is an [fs.ErrNotExist]. Of the options, only [Logger] matters.
func Load(ctx context.Context, group *dist.Group, location string, state State, options ...Option) (*Info, error) {
	group = forCheckpoints(group)
	var folder storage.Folder
	var info *Info
	c, err := NewConfig(options...)
	if err == nil && group.Rank() == 0 {
		if folder, err = storage.Open(ctx, location); err == nil {
			defer folder.Close()
		}
	}
	if err = agree(ctx, group, err); err == nil {
		info, err = load(ctx, group, folder, state, func(_ string, err error) {
			c.Logger.Warn("passing over a damaged checkpoint", "error", err)
		})
	}
	if err == nil && info == nil {
		err = fmt.Errorf("it holds no checkpoint: %w", fs.ErrNotExist)
	}
	if err != nil {
		return nil, fmt.Errorf("loading from %s: %w", storage.Redact(location), err)
	}
	return info, nil
}

// load needs the folder on rank 0 alone.
func load(ctx context.Context, g *dist.Group, folder storage.Folder, state State, skip func(dir string, err error)) (info *Info, err error) {
	err = attempt.InScope(func() error {
		names, err := state.names()
		if err = agree(ctx, g, err, comm.Fact{Subject: fmt.Sprintf("the parts %q", names)}); err != nil {
			return err
		}
		var parts map[string]saved
		if g.Rank() == 0 {
			err = attempt.Do(func() error {
				info, parts, err = readNewest(ctx, folder, names, skip)
				return err
			})
		}
		if err = agree(ctx, g, err); err != nil {
			return err
		}
		if info, err = broadcastInfo(ctx, g, info); err != nil || info == nil {
			return err
		}
		loaded := map[string]torch.State{}
		for _, name := range names {
			if loaded[name], err = (*comm.Group)(g).BroadcastState(ctx, parts[name].State); err != nil {
				return err
			}
		}
		return apply(ctx, g, *info, names, state, loaded)
	})
	return info, err
}

// broadcastInfo goes by JSON, as gob would lose a score of zero.
func broadcastInfo(ctx context.Context, g *dist.Group, info *Info) (*Info, error) {
	type message struct {
		Info     *Info
		Location string
	}
	m := message{Info: info}
	if info != nil {
		m.Location = info.Location
	}
	text, _ := json.Marshal(m) // it was read from JSON
	text, err := dist.BroadcastValue(ctx, g, text, 0)
	if err == nil {
		err = json.Unmarshal(text, &m)
	}
	if m.Info != nil {
		m.Info.Location = m.Location
	}
	return m.Info, err
}

func readNewest(ctx context.Context, folder storage.Folder, names []string, skip func(string, error)) (*Info, map[string]saved, error) {
	dirs, err := checkpointsAt(ctx, folder)
	if err != nil || len(dirs) == 0 {
		return nil, nil, err
	}
	var failures []error
	for _, dir := range dirs {
		var info Info
		parts := torch.Tidy(func() (parts map[string]saved) {
			info, parts, err = read(ctx, folder, dir, names)
			return parts
		})
		if err == nil {
			for i, failure := range failures {
				skip(dirs[i], failure)
			}
			return &info, parts, nil
		}
		if !errors.Is(err, ErrDamaged) { // a network's fault must not cost the run its progress
			return nil, nil, err
		}
		failures = append(failures, err)
	}
	return nil, nil, fmt.Errorf("no checkpoint there is whole (move them away to start afresh):\n%w", errors.Join(failures...))
}

func read(ctx context.Context, folder storage.Folder, dir string, names []string) (Info, map[string]saved, error) {
	info, err := readManifest(ctx, folder, dir)
	if err != nil {
		return info, nil, err
	}
	if held := slices.Sorted(maps.Keys(info.Parts)); !slices.Equal(held, names) {
		return info, nil, fmt.Errorf("%s has the parts %q, but the program asks for %q", info.Location, held, names)
	}
	parts := map[string]saved{}
	for _, name := range names {
		if parts[name], err = readPart(ctx, folder, dir, name, info.Parts[name], true); err != nil {
			return info, nil, err
		}
	}
	return info, parts, nil
}

// apply loads every part or none. The ranks go part by part together, as a part may communicate.
func apply(ctx context.Context, g *dist.Group, info Info, names []string, state State, loaded map[string]torch.State) error {
	var restores []func() error
	for _, name := range names {
		part := stateful(state[name])
		restore, err := snapshot(name, part)
		if err = agree(ctx, g, err); err == nil {
			restores = append(restores, restore)
			err = agree(ctx, g, loadPart(part, loaded[name], info.Parts[name].PerRank, g.Rank()))
		}
		if err != nil {
			err = fmt.Errorf("loading %q from %s: %w", name, info.Location, err)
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

func loadPart(part Stateful, state torch.State, savedPerRank bool, rank int) (err error) {
	if savedPerRank != isPerRank(part) {
		return fmt.Errorf("it was saved with PerRank %t, and is now %t", savedPerRank, !savedPerRank)
	}
	if savedPerRank {
		if state, err = stateOfRank(state, rank); err != nil {
			return err
		}
	}
	return attempt.Do(func() error { return part.LoadState(state) })
}
