package checkpoint

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"path"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

// Merge writes one part of a checkpoint, such as "model", as ordinary safetensors, however it was sharded.
// from is a checkpoint, or a folder of them, of which it takes the newest. to and the options are those of
// [weights.Save]. It needs no other rank, and the memory of one tensor.
//
// A checkpoint that is damaged or has turned non-finite is an error: no older one is taken in its place.
func Merge(ctx context.Context, from, name, to string, options ...weights.Option) (*Info, error) {
	var info *Info
	err := attempt.InScope(func() (err error) {
		info, err = merge(ctx, from, name, to, options)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("merging %q of %s: %w", name, storage.Redact(from), err)
	}
	return info, nil
}

func merge(ctx context.Context, from, name, to string, options []weights.Option) (*Info, error) {
	folder, err := storage.Open(ctx, from)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	dirs, err := checkpointsAt(ctx, folder)
	if err != nil || len(dirs) == 0 {
		return nil, cmp.Or(err, fmt.Errorf("it holds no checkpoint: %w", fs.ErrNotExist))
	}
	m, err := readManifest(ctx, folder, dirs[0])
	if err != nil {
		return nil, err
	}
	if m.Health != nil && m.Health.Poisoned != "" {
		return nil, poisoned(m.Location, *m.Health)
	}
	x, err := indexOfPart(ctx, folder, m, dirs[0], name)
	if err != nil {
		return nil, err
	}
	if _, partial := m.Parts[name+part.FrozenSuffix]; partial {
		slog.Warn("the part was saved with gallop.Trainable, so the merged file lacks its frozen weights: for a whole model, resume the run and call SaveModel", "part", name)
	}
	r := newReader(ctx, folder, &m, dirs[0], x, 0)
	defer r.close()
	standIns := map[string]*torch.Tensor{}
	var stored []string
	for key, e := range x.Tensors {
		if e.TiedTo == "" {
			standIns[key] = placement.StandIn(e.dtype(), e.Shape)
			stored = append(stored, key)
		}
	}
	for key, e := range x.Tensors {
		standIns[key] = standIns[cmp.Or(e.TiedTo, key)]
	}
	return &m.Info, weights.Save(ctx, to, standIns, append(slices.Clip(options), weights.PreferNames(stored...), weights.Streamed(r.readWhole))...)
}

func indexOfPart(ctx context.Context, folder storage.Folder, m manifest, dir, name string) (x *index, err error) {
	part, exists := m.Parts[name]
	switch {
	case m.Sharded[name] != nil:
		return m.Sharded[name], nil
	case !exists:
		return nil, fmt.Errorf("%s has only the parts %q", m.Location, slices.Sorted(maps.Keys(m.Parts)))
	case part.Tensors == nil || part.PerRank:
		return nil, fmt.Errorf("in %s that part has no tensors, or has others for each rank", m.Location)
	}
	err = readFile(ctx, folder, path.Join(dir, name+tensorsSuffix), part.Tensors, func(r *io.SectionReader) (err error) {
		x, err = indexOfFile(r, name+tensorsSuffix, *part.Tensors)
		return err
	})
	return x, err
}
