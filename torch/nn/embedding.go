package nn

import (
	"math"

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
		l.maxNorm = s.between(math.SmallestNonzeroFloat64, math.Inf(1), "WithMaxNorm", norm)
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

// Forward maps integer indices of shape [...] to rows of shape [..., size].
func (e *Embedding) Forward(indices *torch.Tensor) *torch.Tensor {
	l := &e.lookup
	l.limitNorm(e.Weight, indices)
	padding := l.padding
	if padding == nil {
		padding = -1
	}
	return call(opEmbedding, e.Weight, indices, padding, l.scaleGradByFreq, l.sparse)
}
