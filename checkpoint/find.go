package checkpoint

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"reflect"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/finite"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// largestCopied is the size up to which a part is read whole before it is loaded. That costs its memory
// twice over, but lets any failure be undone.
const largestCopied = 16 << 20

// found is a checkpoint whose files have all been checked.
type found struct {
	Manifest *manifest
	Dir      string
	Location string
	// InPlace has the parts that are read straight into their tensors. Rank 0 has the others in memory.
	InPlace map[string]*index

	parts map[string]saved // on rank 0; of those in place, just the Values
	reach access           // set only if some rank but 0 will read
}

// findNewest returns the newest checkpoint that is whole and sound, or nil if there is none at all.
func (l *loader) findNewest(ctx context.Context) (*found, error) {
	var dirs []string
	var err error
	if l.group.Rank() == 0 {
		dirs, err = checkpointsAt(ctx, l.folder)
	}
	if err := agree(ctx, l.group, err); err != nil {
		return nil, err
	}
	if dirs, err = dist.BroadcastValue(ctx, l.group, dirs, 0); err != nil || len(dirs) == 0 {
		return nil, err
	}
	var failures []error
	for _, dir := range dirs {
		f, err := l.check(ctx, dir)
		if err == nil {
			for i, failure := range failures {
				l.passOver(dirs[i], failure)
			}
			return f, nil
		}
		f.free()
		// A network's fault must not cost the run its progress.
		if !errors.Is(err, ErrDamaged) && !errors.Is(err, ErrNonFinite) {
			return nil, err
		}
		failures = append(failures, err)
	}
	all := errors.Join(failures...)
	if errors.Is(all, ErrNonFinite) {
		return nil, fmt.Errorf("no checkpoint there is sound (move them away to start afresh, or open one with checkpoint.AllowNonFinite):\n%w", all)
	}
	return nil, fmt.Errorf("no checkpoint there is whole (move them away to start afresh):\n%w", all)
}

func (f *found) free() {
	for _, part := range f.parts {
		for _, t := range part.Tensors {
			t.Free()
		}
	}
}

func (l *loader) passOver(dir string, failure error) {
	switch {
	case l.group.Rank() != 0:
		return
	case errors.Is(failure, ErrNonFinite):
		l.config.Logger.Warn("passing over a non-finite checkpoint", "error", failure)
	default:
		l.config.Logger.Warn("passing over a damaged checkpoint", "error", failure)
	}
	l.bad[dir] = true
}

// check gives every rank the same verdict on one checkpoint. It changes no part.
func (l *loader) check(ctx context.Context, dir string) (*found, error) {
	g := l.group
	f := &found{Dir: dir, InPlace: map[string]*index{}, parts: map[string]saved{}}
	var err error
	if g.Rank() == 0 {
		err = attempt.Do(func() error { return l.readOnFirst(ctx, f) })
	}
	if err := agree(ctx, g, err); err != nil {
		return f, err
	}
	text, _ := json.Marshal(f) // it was read from JSON; gob would lose a score of zero
	if text, err = dist.BroadcastValue(ctx, g, text, 0); err != nil {
		return f, err
	}
	if g.Rank() != 0 {
		err = json.Unmarshal(text, f)
	}
	if err != nil {
		return f, err
	}
	f.Manifest.Location = f.Location
	if len(f.Manifest.Sharded) == 0 && !slices.ContainsFunc(l.names, func(name string) bool { return l.divided[name] }) {
		return f, nil
	}
	if f.reach, err = agreeOnAccess(ctx, g, l.folderWith(ctx, f)); err != nil {
		return f, err
	}
	if err := agree(ctx, g, f.verifyShards(ctx)); err != nil {
		return f, err
	}
	if g.Rank() == 0 {
		err = attempt.Do(func() error { return l.assemble(ctx, f) })
	}
	return f, agree(ctx, g, err)
}

// readOnFirst reads and checks all but the shards.
func (l *loader) readOnFirst(ctx context.Context, f *found) error {
	m, err := readManifest(ctx, l.folder, f.Dir)
	if err != nil {
		return err
	}
	f.Manifest = &m
	f.Location = m.Location
	if held := slices.Sorted(maps.Keys(m.Parts)); !slices.Equal(held, l.names) {
		return fmt.Errorf("%s has the parts %q, but the program asks for %q", m.Location, held, l.names)
	}
	if m.Health != nil && m.Health.Poisoned != "" && !l.config.AllowNonFinite {
		return poisoned(m.Location, *m.Health)
	}
	var findings finite.Findings
	for _, name := range l.names {
		kinds, err := l.readPart(ctx, f, name)
		if err != nil {
			return err
		}
		if m.Health == nil {
			findings = append(findings, judgeStored(&l.origins.of(name, l.state[name]).Watch, m, name, kinds)...)
		}
	}
	verdict := findings.Verdict()
	if m.Health != nil {
		verdict = *m.Health
	}
	if verdict.Poisoned != "" && !l.config.AllowNonFinite {
		return poisoned(m.Location, verdict)
	}
	if verdict != (finite.Verdict{}) {
		l.bad[f.Dir] = verdict.Poisoned != ""
		l.config.Logger.Warn("loading state that has turned non-finite", "checkpoint", m.Location, "found", verdict.String())
	}
	return nil
}

// readPart chooses how a part is loaded. If the manifest has no verdict, it returns what the tensors hold.
func (l *loader) readPart(ctx context.Context, f *found, name string) (kinds map[string]finite.Kinds, err error) {
	m, p := f.Manifest, l.state[name]
	files, x := m.Parts[name], m.Sharded[name]
	writable := !files.PerRank && (standardOf(p) != nil || len(liveTensors(p)) > 0)
	if writable && files.Tensors != nil && (l.divided[name] || files.Tensors.Size > largestCopied) {
		err = readFile(ctx, l.folder, path.Join(f.Dir, name+tensorsSuffix), files.Tensors, func(r *io.SectionReader) (err error) {
			if x, err = indexOfFile(r, name+tensorsSuffix, *files.Tensors); err == nil && m.Health == nil {
				kinds, err = finite.ScanFile(r)
			}
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	if writable && x != nil && tiesFit(x, liveTensors(p)) {
		f.InPlace[name] = x
		files.Tensors = nil
	}
	f.parts[name], err = readPart(ctx, l.folder, f.Dir, name, files)
	if m.Health == nil && files.Tensors != nil {
		kinds = finite.Scan(f.parts[name].Tensors)
	}
	return kinds, err
}

// tiesFit is false if a model ties tensors that were saved apart, which must then be compared.
func tiesFit(x *index, live map[string]*torch.Tensor) bool {
	stored := map[*torch.Tensor]string{}
	for key, t := range live {
		e, saved := x.Tensors[key]
		if e.TiedTo != "" {
			key = e.TiedTo
		}
		if earlier, tied := stored[t]; saved && tied && earlier != key {
			return false
		} else if saved {
			stored[t] = key
		}
	}
	return true
}

// folderWith returns nil unless this rank sees the checkpoint that rank 0 has found.
func (l *loader) folderWith(ctx context.Context, f *found) storage.Folder {
	if l.group.Rank() == 0 {
		return l.folder
	}
	if l.own == nil {
		folder, err := storage.Open(ctx, l.address)
		if err != nil {
			return nil
		}
		l.own = folder
	}
	m, err := readManifest(ctx, l.own, f.Dir)
	if err != nil || !reflect.DeepEqual(m.Parts, f.Manifest.Parts) || !reflect.DeepEqual(m.Blocks, f.Manifest.Blocks) {
		return nil
	}
	return l.own
}

// verifyShards checks this rank's turn of the files. With as many ranks as saved them, those are its own.
func (f *found) verifyShards(ctx context.Context) error {
	for _, name := range slices.Sorted(maps.Keys(f.Manifest.Sharded)) {
		for _, file := range f.Manifest.Sharded[name].Files {
			if !f.reach.turn(file.Rank) {
				continue
			}
			if err := verifyFile(ctx, f.reach.folder, path.Join(f.Dir, file.Name), file.File); err != nil {
				return err
			}
		}
	}
	return nil
}

// assemble gives rank 0 the whole of each sharded part that cannot be read in place.
func (l *loader) assemble(ctx context.Context, f *found) (err error) {
	for name, x := range f.Manifest.Sharded {
		if f.InPlace[name] != nil {
			continue
		}
		r, part := newReader(ctx, l.folder, f.Manifest, f.Dir, x, 0), f.parts[name]
		part.Tensors, err = r.readAll()
		r.close()
		f.parts[name] = part
		if err != nil {
			return err
		}
	}
	return nil
}
