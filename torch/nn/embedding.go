package nn

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

// lookup holds the settings that both kinds of embedding have.
type lookup struct {
	padding         any // a row's index, or nil
	maxNorm         float64
	scaleGradByFreq bool
	sparse          bool
}

// finishLookup reads an embedding's last options, and draws its table.
func (s *settings) finishLookup(count, size int) (lookup, *torch.Tensor) {
	l := lookup{scaleGradByFreq: setting(s, "WithScaleGradByFreq", false), sparse: setting(s, "WithSparse", false)}
	if norm, given := lookUp[float64](s, "WithMaxNorm"); given {
		l.maxNorm = s.positive("WithMaxNorm", norm)
	}
	padding, padded := lookUp[int](s, "WithPaddingIndex")
	f := s.factory()
	s.finish()
	s.atLeast(1, "the number of rows or features", count, size)
	if padding < -count || padding >= count {
		s.fail("WithPaddingIndex(%d) is not one of %d rows", padding, count)
	}
	weight := f.empty(count, size).NormalInPlace(0, 1)
	if padded {
		l.padding = (padding + count) % count
		weight.Select(0, padding).ZeroInPlace().Free()
	}
	return l, weight.SetRequiresGrad(true)
}

func (l *lookup) limitNorm(weight, indices *torch.Tensor) {
	if l.maxNorm > 0 {
		torch.Scope(func() { aten.EmbeddingRenormInPlace(weight.Detach(), indices.Contiguous(), l.maxNorm, 2) })
	}
}

// Embedding looks up rows of a table.
type Embedding struct {
	Hooks
	Weight *torch.Tensor // [count, size]

	lookup lookup
}

// NewEmbedding returns a table of count rows. It takes [WithPaddingIndex], [WithMaxNorm],
// [WithScaleGradByFreq] and [WithSparse].
func NewEmbedding(count, size int, options ...Option) *Embedding {
	s := settings{of: "NewEmbedding", options: options}
	e := &Embedding{}
	e.lookup, e.Weight = s.finishLookup(count, size)
	return e
}

var opEmbedding = native.NewOp("aten::embedding")

// Sparse reports whether the weight gets a sparse gradient.
func (e *Embedding) Sparse() bool { return e.lookup.sparse }

// Forward maps integer indices of shape [...] to rows of shape [..., size].
func (e *Embedding) Forward(indices *torch.Tensor) *torch.Tensor {
	return runLayer(e, (*Embedding).forward, indices)
}

func (e *Embedding) forward(indices *torch.Tensor) *torch.Tensor {
	l := &e.lookup
	l.limitNorm(e.Weight, indices)
	padding := l.padding
	if padding == nil {
		padding = -1
	}
	return call(opEmbedding, e.Weight, indices, padding, l.scaleGradByFreq, l.sparse)
}

// EmbeddingBag looks up bags of rows and combines each, without holding the rows in between.
type EmbeddingBag struct {
	Hooks
	Weight *torch.Tensor // [count, size]

	lookup     lookup
	reduction  int
	lastOffset bool
}

// These are libtorch's codes.
const (
	bagSum = iota
	bagMean
	bagMax
)

// NewEmbeddingBag returns a table of count rows. It takes [WithReduction],
// [WithIncludeLastOffset] and the options of [NewEmbedding].
func NewEmbeddingBag(count, size int, options ...Option) *EmbeddingBag {
	s := settings{of: "NewEmbeddingBag", options: options}
	e := &EmbeddingBag{
		reduction:  s.oneOf("WithReduction", setting(&s, "WithReduction", "mean"), "sum", "mean", "max"),
		lastOffset: setting(&s, "WithIncludeLastOffset", false),
	}
	e.lookup, e.Weight = s.finishLookup(count, size)
	if e.reduction == bagMax && (e.lookup.sparse || e.lookup.scaleGradByFreq) {
		s.fail(`WithReduction("max") works with neither WithSparse nor WithScaleGradByFreq`)
	}
	return e
}

var opEmbeddingBag = native.NewOp("aten::embedding_bag.padding_idx")

// Sparse reports whether the weight gets a sparse gradient.
func (e *EmbeddingBag) Sparse() bool { return e.lookup.sparse }

// Forward returns [bags, size]. Indices are [bags, length] with nil offsets, or flat with the offset
// at which each bag starts. A sum takes [WithWeight], of the indices' shape.
func (e *EmbeddingBag) Forward(indices, offsets *torch.Tensor, options ...Option) *torch.Tensor {
	return runLayerAll(e, tensors{indices, offsets}, options, func(in tensors, options []Option) tensors {
		return tensors{e.forward(in[0], in[1], options)}
	})[0]
}

func (e *EmbeddingBag) forward(indices, offsets *torch.Tensor, options []Option) *torch.Tensor {
	s := settings{of: "EmbeddingBag", options: options}
	weights, shape := s.tensor("WithWeight"), indices.Shape()
	s.finish()
	if weights != nil && (e.reduction != bagSum || !slices.Equal(weights.Shape(), shape)) {
		s.fail(`WithWeight needs WithReduction("sum") and the indices' shape, %v`, shape)
	}
	return torch.Tidy(func() *torch.Tensor {
		lastOffset, l := e.lastOffset, &e.lookup
		switch {
		case len(shape) == 2 && shape[1] > 0 && offsets == nil:
			offsets = torch.Arange(shape[0], indices.DType(), indices.Device()).MulScalar(shape[1])
			indices, lastOffset = indices.Reshape(-1), false
			if weights != nil {
				weights = weights.Reshape(-1)
			}
		case len(shape) == 1 && offsets != nil && offsets.Dim() == 1:
			checkOffsets(&s, offsets, shape[0], lastOffset)
		default:
			s.fail("the indices have shape %v, but must be [bags, length] with nil offsets, or [count] with offsets of shape [bags]", shape)
		}
		l.limitNorm(e.Weight, indices)
		results := opEmbeddingBag.Call(e.Weight, indices, offsets, l.scaleGradByFreq, e.reduction, l.sparse, weights, lastOffset, l.padding)
		return (*torch.Tensor)(results.Tensor(0))
	})
}

// checkOffsets guards libtorch's CPU kernels, which trust all offsets but the first and the last.
// On a GPU the check would cost a wait.
func checkOffsets(s *settings, offsets *torch.Tensor, count int, lastOffset bool) {
	if offsets.Device() != torch.CPU {
		return
	}
	starts := torch.ToSlice[int](offsets)
	last := len(starts) - 1
	switch {
	case last < 0 && count == 0 && !lastOffset:
	case last < 0 || starts[0] != 0 || starts[last] > count || !slices.IsSorted(starts):
		s.fail("the offsets must start at 0, never fall, and not pass %d, the number of indices", count)
	case lastOffset && starts[last] != count:
		s.fail("WithIncludeLastOffset: the last offset is %d, but there are %d indices", starts[last], count)
	}
}
