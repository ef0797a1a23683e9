package data

import (
	"context"
	"math/rand/v2"
	"reflect"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Tensors holds samples in memory, one in each row of its tensors. It is a [Source] that fetches a
// whole batch with one call for each tensor, and also a [Dataset], for [Split] and the like.
type Tensors[B any] struct {
	all    B
	length int
}

// FromTensors returns the samples in all, which is a tensor or a struct, map or slice of tensors
// that agree in their first dimension. It panics with a [*torch.Error] if all is anything else. The
// result shares the tensors' memory, and outlives their scope.
func FromTensors[B any](all B) *Tensors[B] {
	length, first := -1, ""
	rewriter{
		tensor: func(name string, t *torch.Tensor) *torch.Tensor {
			if t.Dim() == 0 {
				native.Fail("FromTensors: %s has no dimensions, so it has no rows", describe(name))
			}
			if length < 0 {
				length, first = t.Size(0), name
			} else if t.Size(0) != length {
				native.Fail("FromTensors: %s has %d rows, but %s has %d", describe(name), t.Size(0), describe(first), length)
			}
			return t
		},
		other: func(name string, v reflect.Value) {
			if !v.IsZero() {
				native.Fail("FromTensors: %s is a %s, not a tensor: use FromDataset for such samples", describe(name), v.Type())
			}
		},
	}.run(&all)
	if length < 0 {
		native.Fail("FromTensors: this %T holds no tensor", all)
	}
	return &Tensors[B]{mapTensors(all, func(_ string, t *torch.Tensor) *torch.Tensor { return t.Detach().Keep() }), length}
}

// Len implements [Dataset].
func (d *Tensors[B]) Len() int { return d.length }

// Get implements [Dataset]. The sample's tensors are views of one row.
func (d *Tensors[B]) Get(_ context.Context, index int, _ *rand.Rand) (sample B, err error) {
	if err := checkIndex(index, d.length); err != nil {
		return sample, err
	}
	err = torch.Try(func() {
		sample = mapTensors(d.all, func(_ string, t *torch.Tensor) *torch.Tensor { return t.Select(0, index) })
	})
	return sample, err
}

// rows must run in a scope.
func (d *Tensors[B]) rows(indices []int) B {
	index := torch.FromSlice(indices)
	return mapTensors(d.all, func(_ string, t *torch.Tensor) *torch.Tensor {
		if device := t.Device(); device != torch.CPU {
			return t.IndexSelect(0, index.To(device))
		}
		return t.IndexSelect(0, index)
	})
}

//nolint:unused // called through Source, which the linter misses for a generic type
func (d *Tensors[B]) reader() reader[B] { return FromDataset[B](d, nil).reader() }
