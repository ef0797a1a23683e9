package weights

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/deferred"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// File is a state dict that is open, so that its tensors can be read one at a time, or in part.
type File struct {
	set   *fileSet
	views map[string]*tensorfile.View
	parts map[*tensorfile.Block]part
}

// Open opens what [Load] would read. ctx also bounds the reads of a remote file.
func Open(ctx context.Context, location string) (*File, error) {
	s, err := open(ctx, location)
	if err != nil {
		return nil, err
	}
	f, err := newFile(s)
	if err != nil {
		s.close()
	}
	return f, err
}

// NewFile is [Open] for the size bytes of one file in r.
func NewFile(r io.ReaderAt, size int64) (*File, error) {
	c, err := parse(r, size)
	if err != nil {
		return nil, err
	}
	return newFile(&fileSet{root: c.root, metadata: c.metadata, parts: []part{{contents: c, r: r, size: size}}})
}

func newFile(s *fileSet) (*File, error) {
	views, err := flat[*tensorfile.View](s.root)
	if err != nil {
		return nil, withLocation(s.location, fmt.Errorf("%w: use LoadValue and StateDict", err))
	}
	f := &File{s, views, map[*tensorfile.Block]part{}}
	for _, p := range s.parts {
		for _, b := range p.blocks {
			f.parts[b] = p
		}
	}
	return f, nil
}

// Close closes the files that [Open] opened.
func (f *File) Close() error { return f.set.close() }

// Metadata returns that of safetensors.
func (f *File) Metadata() map[string]string { return f.set.metadata }

// Tensors describes the tensors in the order in which they are stored, which is the fastest to read.
func (f *File) Tensors() []TensorInfo {
	names := slices.Sorted(maps.Keys(f.views))
	order := map[*tensorfile.Block]int{}
	for _, p := range f.set.parts {
		for _, b := range p.blocks {
			order[b] = len(order)
		}
	}
	slices.SortStableFunc(names, func(a, b string) int { return order[f.views[a].Block] - order[f.views[b].Block] })
	l := lister{first: map[tensorfile.SameView]string{}}
	for _, name := range names {
		l.add(name, f.views[name])
	}
	return l.tensors
}

// ReadInto fills a tensor, of any dtype and device, with the part of a stored one that has its shape and
// begins at offset. A nil offset is the stored one's start.
//
// From safetensors it reads only the rows that it needs, a few MiB at a time. From a torch.save file it
// reads all of the stored tensor, for the sake of its checksum.
func (f *File) ReadInto(ctx context.Context, name string, offset []int, into *torch.Tensor) error {
	v := f.views[name]
	if v == nil {
		return withLocation(f.set.location, fmt.Errorf("it has no tensor %q", name))
	}
	p := f.parts[v.Block]
	return withLocation(p.location, attempt.InScope(func() error {
		box := placement.Box{Offset: offset, Shape: into.Shape()}
		if offset == nil {
			box = placement.WholeBox(box.Shape)
		}
		if !fits(box, v.Shape) {
			return fmt.Errorf("tensor %q has shape %v, and so no part of shape %v at %v", name, v.Shape, box.Shape, box.Offset)
		}
		if into.Numel() == 0 {
			return nil
		}
		if v.Strides == nil && v.Block.CRC == 0 && v.Block.Inline == nil && len(v.Shape) > 0 {
			return readRows(ctx, v, p.r, box, into.Detach())
		}
		if err := v.Block.Load(ctx, p.r); err != nil {
			return err
		}
		into.Detach().CopyInPlace(box.Of(v.Tensor))
		return nil
	}))
}

func fits(box placement.Box, shape []int) bool {
	if len(box.Offset) != len(shape) || len(box.Shape) != len(shape) {
		return false
	}
	for d, size := range shape {
		if box.Offset[d] < 0 || box.Offset[d] > size-box.Shape[d] {
			return false
		}
	}
	return true
}

// readRows is for a view that is its whole block, in row-major order.
func readRows(ctx context.Context, v *tensorfile.View, r io.ReaderAt, box placement.Box, into *torch.Tensor) error {
	rowBytes := v.Block.Size / int64(v.Shape[0])
	atOnce := int(max(1, tensorfile.Chunk/rowBytes))
	for done := 0; done < box.Shape[0]; done += atOnce {
		rows := min(atOnce, box.Shape[0]-done)
		slab := tensorfile.Block{Name: v.Block.Name, DType: v.Block.DType, Start: v.Block.Start + int64(box.Offset[0]+done)*rowBytes, Size: int64(rows) * rowBytes}
		slab.Views = []*tensorfile.View{{Block: &slab, Shape: slices.Concat([]int{rows}, v.Shape[1:])}}
		wanted := placement.Box{Offset: slices.Concat([]int{0}, box.Offset[1:]), Shape: slices.Concat([]int{rows}, box.Shape[1:])}
		err := attempt.InScope(func() error {
			if err := slab.Load(ctx, r); err != nil {
				return err
			}
			into.Narrow(0, done, rows).CopyInPlace(wanted.Of(slab.Views[0].Tensor))
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// LoadModel is [Load] and then nn.LoadStateDict, whose options it takes, without the state dict's memory:
// it reads straight into the model. A model from nn.Defer never draws the weights that it gets here. Of a
// model that is sharded or split, each rank reads only its own part, and every rank must make the call.
//
// Keys, shapes and dtypes are checked first, and the model is unchanged if they are wrong. A file that
// then fails to be read leaves the model partly loaded.
func LoadModel(ctx context.Context, location string, model any, options ...nn.Option) error {
	f, err := Open(ctx, location)
	if err != nil {
		return err
	}
	defer f.Close()
	return attempt.InScope(func() error {
		own := nn.StateDict(model)
		names, err := f.rehearse(ctx, model, own, options)
		if err != nil {
			return withLocation(f.set.location, err)
		}
		var targets []*torch.Tensor
		for _, name := range names {
			if local := placement.ShareOf(own[name]).Local; local != nil {
				targets = append(targets, local)
			}
		}
		deferred.Forget(targets)
		for _, name := range names {
			for _, piece := range placement.ShareOf(own[name]).Pieces() {
				if err := f.ReadInto(ctx, name, piece.Offset, piece.View); err != nil {
					return fmt.Errorf("%w; the model is partly loaded", err)
				}
			}
			placement.Changed(own[name])
		}
		deferred.Materialize(targets) // which now only ends the bookkeeping
		return nil
	})
}

// rehearse checks a load, and returns one stored name for each tensor that it is to fill.
func (f *File) rehearse(ctx context.Context, model any, own map[string]*torch.Tensor, options []nn.Option) (names []string, err error) {
	dict, first := map[string]*torch.Tensor{}, map[*torch.Tensor]string{}
	for _, stored := range f.Tensors() {
		target := own[stored.Name]
		dict[stored.Name] = placement.Rehearsal(target, stored.DType, stored.Shape)
		earlier, tied := first[target]
		switch {
		case dict[stored.Name] != target:
		case !tied:
			first[target] = stored.Name
			names = append(names, stored.Name)
		case f.views[earlier].Identity() != f.views[stored.Name].Identity():
			// The file has two copies of what the model ties, which must be equal.
			for _, name := range []string{earlier, stored.Name} {
				dict[name] = torch.Empty(stored.Shape, f.views[name].Block.DType)
				if err := f.ReadInto(ctx, name, nil, dict[name]); err != nil {
					return nil, err
				}
			}
		}
	}
	return names, nn.LoadStateDict(model, dict, options...)
}
