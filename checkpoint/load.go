package checkpoint

import (
	"context"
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

// Resume loads the newest sound checkpoint into state, and describes it. If the folder has none at
// all, it only checks that state could be saved, and returns nil. One that is damaged, or whose state
// has turned non-finite, is named in a warning and passed over. If all are, that is an error.
//
// Resume also repeats what the saved run did after it had begun to train: it freezes and unfreezes
// parameters, and adds optimizers' groups.
//
// The checkpoint must have just the parts that state has. If any part on any rank cannot be loaded,
// every part on every rank is left as it was, but for such groups. The exception is a storage that fails
// after a checkpoint has been checked: large parts are then partly loaded, as the error says.
func (s *Store) Resume(ctx context.Context, state State) (*Info, error) {
	if err := s.Wait(ctx); err != nil {
		return nil, err
	}
	info, err := (&loader{group: s.group, address: s.address, folder: s.folder, config: s.config, origins: s.origins, bad: s.bad}).load(ctx, state)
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
		info, err = (&loader{group: group, address: location, folder: folder, config: c, origins: origins{}, bad: map[string]bool{}}).load(ctx, state)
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
	address string
	folder  storage.Folder // rank 0's
	own     storage.Folder // another rank's, if it has had to look
	config  Config
	origins origins
	bad     map[string]bool // gets the folders that are found damaged or poisoned

	state   State
	names   []string
	divided map[string]bool // among the ranks of this job
}

func (l *loader) load(ctx context.Context, state State) (info *Info, err error) {
	g := l.group
	defer func() {
		if l.own != nil {
			l.own.Close()
		}
	}()
	err = attempt.InScope(func() (err error) {
		l.state = state
		l.names, err = state.names()
		if err = agree(ctx, g, err, comm.Fact{Subject: fmt.Sprintf("the parts %q", l.names)}); err != nil {
			return err
		}
		l.origins.forgetReplaced(state)
		l.origins.observe(l.names, state)
		if l.divided, err = agreeOnDivided(ctx, g, l.names, func(name string) bool { return isDivided(state[name]) }); err != nil {
			return err
		}
		f, err := l.findNewest(ctx)
		if err != nil || f == nil {
			return err
		}
		loaded := map[string]torch.State{}
		for _, name := range l.names {
			if loaded[name], err = (*comm.Group)(g).BroadcastState(ctx, f.parts[name].State); err != nil {
				return err
			}
		}
		info = &f.Manifest.Info
		return l.apply(ctx, f, loaded)
	})
	return info, err
}
