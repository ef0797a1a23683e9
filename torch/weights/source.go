package weights

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

var (
	viewIdentity = native.NewFunc("views.identity")
	resolveConj  = native.NewOp("aten::resolve_conj")
	resolveNeg   = native.NewOp("aten::resolve_neg")
)

// source is a tensor that is about to be written.
type source struct {
	name   string   // the first that it was met under
	tied   []string // its other names
	tensor *torch.Tensor
	dtype  torch.DType
	shape  []int
	size   int64
	fetch  func(name string) (*torch.Tensor, error) // nil unless tensor is a stand-in
}

// sources finds the tensors that are the same view of the same memory.
type sources struct {
	list   []*source
	byView map[string]*source
}

func (s *sources) add(name string, t *torch.Tensor) (*source, error) {
	if t == nil {
		return nil, fmt.Errorf("tensor %q is nil", name)
	}
	fresh := &source{name: name, tensor: t}
	var view string
	var refusal error
	err := torch.Try(func() {
		switch {
		case t.Layout() != torch.Strided:
			refusal = errors.New("it is sparse: save its ToDense instead")
		case t.Device().Type() == torch.Meta.Type():
			refusal = errors.New("it is on the meta device, and has no elements")
		case placement.ShareOf(t).Placement != nil:
			refusal = errors.New("this rank has only a part of it: on every rank, call acc.SaveModel")
		case t.Dim() > tensorfile.MaxDims:
			refusal = tensorfile.OverLimit("it has %d dimensions, and the limit is %d", t.Dim(), tensorfile.MaxDims)
		default:
			fresh.dtype, fresh.shape = t.DType(), t.Shape()
			fresh.size, refusal = tensorfile.ByteSize(fresh.dtype, fresh.shape)
			view = fmt.Sprint(viewIdentity.Call(t), fresh.dtype, fresh.shape, t.Strides())
		}
	})
	if err := errors.Join(err, refusal); err != nil {
		return nil, fmt.Errorf("tensor %q: %w", name, err)
	}
	if known := s.byView[view]; known != nil {
		known.tied = append(known.tied, name)
		return known, nil
	}
	if s.byView == nil {
		s.byView = map[string]*source{}
	}
	s.byView[view] = fresh
	s.list = append(s.list, fresh)
	return fresh, nil
}

// sourcesOf returns the distinct tensors of a state dict, sorted by name. A tied one goes by the
// first of the preferred names that it has.
func sourcesOf(tensors map[string]*torch.Tensor, c config) ([]*source, error) {
	var s sources
	added := make(map[string]bool, len(tensors))
	for _, name := range slices.Concat(c.preferred, slices.Sorted(maps.Keys(tensors))) {
		t, ok := tensors[name]
		if !ok || added[name] {
			continue
		}
		added[name] = true
		if !utf8.ValidString(name) {
			return nil, fmt.Errorf("the name %q is not valid UTF-8", name)
		}
		if _, err := s.add(name, t); err != nil {
			return nil, err
		}
	}
	for _, source := range s.list {
		source.fetch = c.fetch
	}
	slices.SortFunc(s.list, func(a, b *source) int { return strings.Compare(a.name, b.name) })
	return s.list, nil
}

func (s *source) fetched() (*torch.Tensor, error) {
	t, err := s.fetch(s.name)
	if err == nil && (t.DType() != s.dtype || !slices.Equal(t.Shape(), s.shape)) {
		err = fmt.Errorf("tensor %q was to be %v%v, but is %v%v", s.name, s.dtype, s.shape, t.DType(), t.Shape())
	}
	return t, err
}

// writeTo writes the elements in row-major order. It copies them only if they are strided or on
// another device.
func (s *source) writeTo(ctx context.Context, w io.Writer) error {
	var writeErr error
	err := torch.Try(func() {
		torch.Scope(func() {
			t := s.tensor
			if s.fetch != nil {
				if t, writeErr = s.fetched(); writeErr != nil {
					return
				}
			}
			dense := resolveNeg.Call(resolveConj.Call(t.Detach()).Tensor(0)).Tensor(0)
			native.WithBytes((*native.Tensor)((*torch.Tensor)(dense).Contiguous().To(torch.CPU)), func(data []byte) {
				if int64(len(data)) != s.size {
					writeErr = fmt.Errorf("tensor %q changed size while it was saved", s.name)
				}
				for part := range slices.Chunk(data, tensorfile.Chunk) {
					if writeErr == nil {
						writeErr = context.Cause(ctx)
					}
					if writeErr != nil {
						return
					}
					_, writeErr = w.Write(part)
				}
			})
		})
	})
	if err != nil {
		return fmt.Errorf("tensor %q: %w", s.name, err)
	}
	return writeErr
}
