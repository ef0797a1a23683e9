package export

import (
	"context"

	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch/weights"
)

// Info describes an archive.
type Info struct {
	TorchVersion        string // that wrote it
	Inputs, Outputs     []Value
	Parameters, Buffers []weights.TensorInfo
	// Training says what its graph does that evaluation should not, such as "dropout", or is empty.
	Training string
	// Unsupported has a line for each thing that keeps it from loading, with what to do.
	Unsupported []string
	// NoRuntime is why it is not known whether libtorch has the graph's operators, or nil.
	NoRuntime error
}

// Inspect describes an archive, even one whose graph cannot run, and reads all of it to check for damage. It
// needs little memory, and no runtime. It takes [AllowOperators].
func Inspect(ctx context.Context, location string, options ...Option) (Info, error) {
	f, err := open(ctx, location)
	if err != nil {
		return Info{}, err
	}
	defer f.close()
	info, err := f.inspect(ctx, newConfig(options))
	return info, storage.PathError("load", f.location, err)
}

func (f *file) inspect(ctx context.Context, c config) (Info, error) {
	operators := newCatalog(c.namespaces)
	o, err := newOutline(f.Archive)
	if err != nil {
		return Info{}, err
	}
	g, problems, err := lower(f.Archive, o, operators, false)
	if err != nil {
		return Info{}, err
	}
	for _, block := range f.Blocks {
		if err := block.Read(ctx, f.reader, 0, nil); err != nil {
			return Info{}, err
		}
	}
	info := Info{TorchVersion: f.TorchVersion, Unsupported: problems, NoRuntime: operators.noRuntime}
	info.Inputs, info.Outputs = describe(g.signature.inputs), describe(g.signature.outputs)
	if found := findHabits(o, g).training; len(found) > 0 {
		info.Training = found[0].what
	}
	for _, s := range o.slots {
		t := weights.TensorInfo{Name: s.name, DType: s.stored.Block.DType, Shape: s.stored.Shape}
		if s.tie.first != s {
			t.TiedTo = s.tie.first.name
		}
		if s.role == parameter {
			info.Parameters = append(info.Parameters, t)
		} else if s.role != constant {
			info.Buffers = append(info.Buffers, t)
		}
	}
	return info, nil
}
