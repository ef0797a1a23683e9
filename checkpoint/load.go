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
	"github.com/gallop-ml/gallop/internal/finite"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// Resume loads the newest sound checkpoint into state, and describes it. If the folder has none at
// all, it only checks that state could be saved, and returns nil. One that is damaged, or whose state
// has turned non-finite, is named in a warning and passed over. If all are, that is an error.
//
// Resume also repeats what the saved run did after it had begun to train: it freezes and unfreezes
// parameters, and adds optimizers' groups.
//
// The checkpoint must have just the parts that state has. If any part on any rank cannot be loaded,
// every part on every rank is left as it was, but for such groups.
func (s *Store) Resume(ctx context.Context, state State) (*Info, error) {
	if err := s.Wait(ctx); err != nil {
		return nil, err
	}
	info, err := loader{s.group, s.folder, s.config, s.origins, s.bad}.load(ctx, state)
	if err == nil && info == nil { // better now than at the first save, when there is work to lose
		err = attempt.InScope(func() error {
			_, err := s.capture(ctx, slices.Sorted(maps.Keys(state)), state)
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
// lock, and finding nothing is an [fs.ErrNotExist]. Of the options, only [Logger], [AllowNonFinite]
// and [OverrideHyperparameters] matter.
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
		info, err = loader{group, folder, c, origins{}, map[string]bool{}}.load(ctx, state)
	}
	if err == nil && info == nil {
		err = fmt.Errorf("it holds no checkpoint: %w", fs.ErrNotExist)
	}
	if err != nil {
		return nil, fmt.Errorf("loading from %s: %w", storage.Redact(location), err)
	}
	return info, nil
}

// loader finds a checkpoint, and brings it to every rank.
type loader struct {
	group   *dist.Group
	folder  storage.Folder // on rank 0 alone
	config  Config
	origins origins
	bad     map[string]bool // gets the folders that are found damaged or poisoned
}

func (l loader) load(ctx context.Context, state State) (info *Info, err error) {
	g := l.group
	err = attempt.InScope(func() error {
		names, err := state.names()
		if err = agree(ctx, g, err, comm.Fact{Subject: fmt.Sprintf("the parts %q", names)}); err != nil {
			return err
		}
		l.origins.forgetReplaced(state)
		l.origins.observe(names, state)
		var m *manifest
		var parts map[string]saved
		if g.Rank() == 0 {
			err = attempt.Do(func() error {
				m, parts, err = l.readNewest(ctx, names, state)
				return err
			})
		}
		if err = agree(ctx, g, err); err != nil {
			return err
		}
		if m, err = broadcastManifest(ctx, g, m); err != nil || m == nil {
			return err
		}
		loaded := map[string]torch.State{}
		for _, name := range names {
			if loaded[name], err = (*comm.Group)(g).BroadcastState(ctx, parts[name].State); err != nil {
				return err
			}
		}
		info = &m.Info
		return l.apply(ctx, *m, names, state, loaded)
	})
	return info, err
}

// broadcastManifest goes by JSON, as gob would lose a score of zero.
func broadcastManifest(ctx context.Context, g *dist.Group, m *manifest) (*manifest, error) {
	var message struct {
		Manifest *manifest
		Location string
	}
	if m != nil {
		message.Manifest, message.Location = m, m.Location
	}
	text, _ := json.Marshal(message) // it was read from JSON
	text, err := dist.BroadcastValue(ctx, g, text, 0)
	if err == nil {
		err = json.Unmarshal(text, &message)
	}
	if message.Manifest != nil {
		message.Manifest.Location = message.Location
	}
	return message.Manifest, err
}

func (l loader) readNewest(ctx context.Context, names []string, state State) (*manifest, map[string]saved, error) {
	dirs, err := checkpointsAt(ctx, l.folder)
	if err != nil || len(dirs) == 0 {
		return nil, nil, err
	}
	var failures []error
	for _, dir := range dirs {
		var m manifest
		parts := torch.Tidy(func() (parts map[string]saved) {
			m, parts, err = l.read(ctx, dir, names, state)
			return parts
		})
		if err == nil {
			for i, failure := range failures {
				l.passOver(dirs[i], failure)
			}
			return &m, parts, nil
		}
		// A network's fault must not cost the run its progress.
		if !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrNonFinite) {
			return nil, nil, err
		}
		failures = append(failures, err)
	}
	all := errors.Join(failures...)
	if errors.Is(all, ErrNonFinite) {
		return nil, nil, fmt.Errorf("no checkpoint there is sound (move them away to start afresh, or open one with checkpoint.AllowNonFinite):\n%w", all)
	}
	return nil, nil, fmt.Errorf("no checkpoint there is whole (move them away to start afresh):\n%w", all)
}

func (l loader) passOver(dir string, failure error) {
	l.bad[dir] = true
	if errors.Is(failure, ErrNonFinite) {
		l.config.Logger.Warn("passing over a non-finite checkpoint", "error", failure)
	} else {
		l.config.Logger.Warn("passing over a damaged checkpoint", "error", failure)
	}
}

func (l loader) read(ctx context.Context, dir string, names []string, state State) (manifest, map[string]saved, error) {
	m, err := readManifest(ctx, l.folder, dir)
	if err != nil {
		return m, nil, err
	}
	if held := slices.Sorted(maps.Keys(m.Parts)); !slices.Equal(held, names) {
		return m, nil, fmt.Errorf("%s has the parts %q, but the program asks for %q", m.Location, held, names)
	}
	if m.Health != nil && m.Health.Poisoned != "" && !l.config.AllowNonFinite {
		return m, nil, poisoned(m.Location, *m.Health)
	}
	parts := map[string]saved{}
	var findings finite.Findings
	for _, name := range names {
		if parts[name], err = readPart(ctx, l.folder, dir, name, m.Parts[name]); err != nil {
			return m, nil, err
		}
		if m.Health == nil {
			findings = append(findings, judgeStored(&l.origins.of(name, state[name]).Watch, m, name, finite.Scan(parts[name].Tensors))...)
		}
	}
	verdict := findings.Verdict()
	if m.Health != nil {
		verdict = *m.Health
	}
	if verdict.Poisoned != "" && !l.config.AllowNonFinite {
		return m, nil, poisoned(m.Location, verdict)
	}
	if verdict != (finite.Verdict{}) {
		l.bad[dir] = verdict.Poisoned != ""
		l.config.Logger.Warn("loading state that has turned non-finite", "checkpoint", m.Location, "found", verdict.String())
	}
	return m, parts, nil
}
