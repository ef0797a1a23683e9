package weights

import (
	"context"

	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

// Info describes a weight file, or an index with its shards.
type Info struct {
	Format   Format
	Shards   []string // their locations, if there is an index
	Size     int64    // bytes in the file, or in all the shards
	Tensors  []TensorInfo
	Metadata map[string]string // of safetensors
}

// TensorInfo describes a tensor. In a nested value, its name joins the keys with dots.
type TensorInfo struct {
	Name   string
	DType  torch.DType
	Shape  []int
	TiedTo string // the first name of the same tensor, if this is not it
}

// Inspect lists what [LoadValue] would return, in the order of the names, without reading the
// tensors' elements. It finds a truncated file or a bad header.
func Inspect(ctx context.Context, location string) (Info, error) {
	s, err := open(ctx, location)
	if err != nil {
		return Info{}, err
	}
	defer s.close()
	info := Info{Format: Safetensors, Metadata: s.metadata}
	for _, p := range s.parts {
		info.Format = p.format
		info.Size += p.size
		if p.location != s.location {
			info.Shards = append(info.Shards, p.location)
		}
	}
	l := lister{first: map[tensorfile.SameView]string{}}
	l.add("", s.root)
	if l.spent > tensorfile.MaxHeader {
		return Info{}, withLocation(s.location, tensorfile.OverLimit("its names are oversized: the limit is %d bytes in all", tensorfile.MaxHeader))
	}
	info.Tensors = l.tensors
	return info, nil
}

type lister struct {
	tensors []TensorInfo
	first   map[tensorfile.SameView]string
	spent   int // each name repeats the keys above it
}

func (l *lister) add(path string, value any) {
	if v, ok := value.(*tensorfile.View); ok {
		key := v.Identity()
		first, tied := l.first[key]
		if !tied {
			l.first[key] = path
		}
		l.tensors = append(l.tensors, TensorInfo{path, v.Block.DType, v.Shape, first})
	}
	for key, item := range children(value) {
		switch item.(type) {
		case *tensorfile.View, []any, Tuple, map[string]any, map[any]any:
			inner := childPath(path, key)
			if l.spent += len(inner); l.spent > tensorfile.MaxHeader {
				return
			}
			l.add(inner, item)
		}
	}
}

// Verify returns the error that [LoadValue] would give for a damaged file, in little memory. It
// reads the elements that can be checked: torch.save files have checksums, and safetensors has none.
func Verify(ctx context.Context, location string) error {
	s, err := open(ctx, location)
	if err != nil {
		return err
	}
	defer s.close()
	for _, p := range s.parts {
		for _, b := range p.blocks {
			if b.CRC == 0 && b.DType != torch.Bool {
				continue
			}
			if err := b.Read(ctx, p.r, 0, nil); err != nil {
				return withLocation(p.location, err)
			}
		}
	}
	return nil
}
