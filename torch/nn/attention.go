package nn

import (
	"math"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

var opAttention = native.NewOp("aten::scaled_dot_product_attention")

// Attention is scaled dot-product attention over [batch, heads, length, features] tensors. It takes
// one of [WithCausal], [WithCausalAtEnd] and [WithAllowed], and also [WithScale], [WithGroupedQuery] and
// [WithDropout]. Dropout applies whenever it is given, so pass 0 in evaluation.
func Attention(query, key, value *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "Attention", options: options}
	mask := s.tensor("WithAllowed")
	causal, atEnd := s.causality()
	p, grouped := s.dropout(0), setting(&s, "WithGroupedQuery", false)
	var scale any
	if given, ok := lookUp[float64](&s, "WithScale"); ok {
		scale = given
	}
	s.finish()
	if causal && mask != nil {
		s.fail("takes a causal option or WithAllowed, not both: make the mask causal")
	}
	// libtorch's CPU kernel takes the values' length and heads from the keys.
	k, v := key.Shape(), value.Shape()
	if len(k) < 2 || len(v) < 2 || k[len(k)-2] != v[len(v)-2] {
		s.fail("the keys have shape %v and the values %v, but they must be equally long", k, v)
	}
	if grouped && !slices.Equal(k[:len(k)-2], v[:len(v)-2]) {
		s.fail("the keys have shape %v and the values %v, but WithGroupedQuery needs the same heads in both", k, v)
	}
	if causal && atEnd {
		queries, keys := query.Size(-2), k[len(k)-2]
		offset := causalOffset(s.of, queries, keys)
		causal = offset == 0           // libtorch's kernels align with the first key
		if offset > 0 && queries > 1 { // a lone query sees every key
			mask = torch.Tidy(func() *torch.Tensor {
				return torch.Ones([]int{queries, keys}, torch.Bool, query.Device()).Tril(torch.Arg("diagonal", offset))
			})
			defer mask.Free()
		}
	}
	return call(opAttention, query, key, value, mask, p, causal, scale, grouped)
}

func (s *settings) causality() (causal, atEnd bool) {
	causal = setting(s, "WithCausal", false)
	atEnd = setting(s, "WithCausalAtEnd", false)
	if causal && atEnd {
		s.fail("takes WithCausal or WithCausalAtEnd, not both")
	}
	return causal || atEnd, atEnd
}

// causalOffset returns the position of the first query among the keys, if the last of each coincide.
func causalOffset(caller string, queries, keys int) int {
	if queries > keys {
		native.Fail("%s: WithCausalAtEnd needs a key for each query, but there are %d queries and %d keys", caller, queries, keys)
	}
	return keys - queries
}

func (s *settings) dropout(fallback float64) float64 {
	return s.between(0, 1, "WithDropout", setting(s, "WithDropout", fallback))
}

// MultiheadAttention projects queries, keys and values, attends with several heads, and projects
// the result.
type MultiheadAttention struct {
	Hooks
	Mode
	InProjWeight *torch.Tensor // [3 × size, size], or nil if keys or values have another size

	QProjWeight, KProjWeight, VProjWeight *torch.Tensor // in that case

	InProjBias   *torch.Tensor // [3 × size], or nil
	BiasK, BiasV *torch.Tensor // [1, 1, size], or nil
	OutProj      *Linear

	sizes                [3]int // of queries, keys and values
	heads                int
	dropout              float64
	batchFirst, zeroAttn bool
}

// NewMultiheadAttention returns a layer whose heads share size features. It takes [WithBatchFirst],
// [WithDropout] (0), [WithBias], [WithKeyValueSizes], [WithAddBiasKV] and [WithAddZeroAttn].
func NewMultiheadAttention(size, heads int, options ...Option) *MultiheadAttention {
	s := settings{of: "NewMultiheadAttention", options: options}
	kv := setting(&s, "WithKeyValueSizes", [2]int{size, size})
	m := &MultiheadAttention{
		sizes:      [3]int{size, kv[0], kv[1]},
		heads:      heads,
		dropout:    s.dropout(0),
		batchFirst: setting(&s, "WithBatchFirst", false),
		zeroAttn:   setting(&s, "WithAddZeroAttn", false),
	}
	bias, biasKV, f := setting(&s, "WithBias", true), setting(&s, "WithAddBiasKV", false), s.factory()
	s.finish()
	s.checkHeads(size, heads)
	s.atLeast(1, "WithKeyValueSizes", kv[:]...)

	draw := func(initialise func(*torch.Tensor, ...Option), shape ...int) *torch.Tensor {
		t := f.empty(shape...).SetRequiresGrad(true)
		initialise(t)
		return t
	}
	m.OutProj = NewLinear(size, size, f.options(WithBias(bias))...)
	if kv == [2]int{size, size} {
		m.InProjWeight = draw(InitXavierUniform, 3*size, size)
	} else {
		m.QProjWeight = draw(InitXavierUniform, size, size)
		m.KProjWeight = draw(InitXavierUniform, size, kv[0])
		m.VProjWeight = draw(InitXavierUniform, size, kv[1])
	}
	if bias {
		m.InProjBias = f.full(0, 3*size)
		InitConstant(m.OutProj.Bias, 0)
	}
	if biasKV {
		m.BiasK, m.BiasV = draw(InitXavierNormal, 1, 1, size), draw(InitXavierNormal, 1, 1, size)
	}
	return m
}

func (s *settings) checkHeads(size, heads int) {
	s.atLeast(1, "the number of features or heads", size, heads)
	if size%heads != 0 {
		s.fail("%d heads do not divide %d features", heads, size)
	}
}

// masks says which keys the queries must not see.
type masks struct {
	pairs, padding *torch.Tensor
	causal, atEnd  bool
}

func (s *settings) masks() masks {
	m := masks{pairs: s.tensor("WithMask"), padding: s.tensor("WithPaddingMask")}
	m.causal, m.atEnd = s.causality()
	return m
}

func (m masks) options() []Option {
	return []Option{WithMask(m.pairs), WithPaddingMask(m.padding), WithCausal(m.causal && !m.atEnd), WithCausalAtEnd(m.atEnd)}
}

// Forward attends over [length, batch, features] tensors, whose batch dimension may be left out. It
// takes [WithCausal] or [WithCausalAtEnd], [WithMask] and [WithPaddingMask], which add up. It is
// PyTorch's forward with need_weights=False.
func (m *MultiheadAttention) Forward(query, key, value *torch.Tensor, options ...Option) *torch.Tensor {
	return m.forward(query, key, value, options, false)[0]
}

// ForwardWithWeights is a slower Forward that also returns each head's attention, as
// [batch, heads, queries, keys].
func (m *MultiheadAttention) ForwardWithWeights(query, key, value *torch.Tensor, options ...Option) (output, weights *torch.Tensor) {
	results := m.forward(query, key, value, options, true)
	checkAllOutputs("MultiheadAttention", results)
	return results[0], results[1]
}

func (m *MultiheadAttention) forward(query, key, value *torch.Tensor, options []Option, needWeights bool) tensors {
	return runLayerAll(m, tensors{query, key, value}, options, func(in tensors, options []Option) tensors {
		s := settings{of: "MultiheadAttention", options: options}
		hide := s.masks()
		s.finish()
		results := m.attend(in[0], in[1], in[2], hide, needWeights)
		return results[:]
	})
}

// extent is the size of one call.
type extent struct {
	batch, queries, keys int
	batched              bool
}

func (m *MultiheadAttention) measure(query, key, value *torch.Tensor) extent {
	if m.heads == 0 {
		notConstructed("MultiheadAttention")
	}
	q := query.Shape()
	k, v := q, q
	if key != query || value != query {
		k, v = key.Shape(), value.Shape()
	}
	layout, length, batch := "[length, batch, features]", 0, 1
	if m.batchFirst {
		layout, length, batch = "[batch, length, features]", 1, 0
	}
	rank := len(q)
	if (rank == 2 || rank == 3) && len(k) == rank && len(v) == rank &&
		[3]int{q[rank-1], k[rank-1], v[rank-1]} == m.sizes && slices.Equal(k[:rank-1], v[:rank-1]) {
		if rank == 2 {
			return extent{1, q[0], k[0], false}
		}
		if q[batch] == k[batch] {
			return extent{q[batch], q[length], k[length], true}
		}
	}
	native.Fail("MultiheadAttention: query, key and value have shapes %v, %v and %v, but must be %s with %v features, one batch size, and as many keys as values",
		q, k, v, layout, m.sizes)
	return extent{}
}

// attend keeps PyTorch's layouts throughout, because they decide the order of summation.
func (m *MultiheadAttention) attend(query, key, value *torch.Tensor, hide masks, needWeights bool) [2]*torch.Tensor {
	e, size := m.measure(query, key, value), m.sizes[0]
	width, p := size/m.heads, m.dropout
	if !m.Training() {
		p = 0
	}
	return torch.Tidy(func() [2]*torch.Tensor {
		projected := torch.Tidy(func() [3]*torch.Tensor { return m.project(query, key, value, e) })
		q, k, v, keys := projected[0], projected[1], projected[2], e.keys
		if m.BiasK != nil {
			k = torch.Cat([]*torch.Tensor{k, m.BiasK.Repeat(1, e.batch, 1)}, 0)
			v = torch.Cat([]*torch.Tensor{v, m.BiasV.Repeat(1, e.batch, 1)}, 0)
			keys++
		}
		q = q.View(e.queries, e.batch*m.heads, width).Transpose(0, 1)
		k = k.View(keys, e.batch*m.heads, width).Transpose(0, 1)
		v = v.View(keys, e.batch*m.heads, width).Transpose(0, 1)
		if m.zeroAttn {
			zeros := torch.Zeros([]int{e.batch * m.heads, 1, width}, k.DType(), k.Device())
			k, v = torch.Cat([]*torch.Tensor{k, zeros}, 1), torch.Cat([]*torch.Tensor{v, zeros}, 1)
			keys++
		}
		var bias, output, weights *torch.Tensor
		alignedAtStart := hide.causal && (!hide.atEnd || e.queries == e.keys)
		kernelIsCausal := alignedAtStart && hide.pairs == nil && hide.padding == nil && keys == e.keys && !needWeights
		if !kernelIsCausal {
			if bias = hide.bias(query, e, m.heads); bias != nil && keys > e.keys {
				bias = bias.Pad([]int{0, keys - e.keys})
			}
		}
		if needWeights {
			weights = Drop(scores(q.MulScalar(math.Sqrt(1/float64(width))), k, bias).Softmax(-1), p, p > 0)
			output = weights.Bmm(v).Transpose(0, 1)
			weights = weights.View(e.batch, m.heads, e.queries, keys)
		} else {
			if bias != nil && bias.Size(0) == 1 {
				bias = bias.Unsqueeze(0)
			} else if bias != nil {
				bias = bias.Unflatten(0, []int{e.batch, m.heads})
			}
			q = q.View(e.batch, m.heads, e.queries, width)
			k, v = k.View(e.batch, m.heads, keys, width), v.View(e.batch, m.heads, keys, width)
			output = call(opAttention, q, k, v, bias, p, kernelIsCausal).Permute(2, 0, 1, 3)
		}
		output = m.OutProj.Forward(output.Reshape(e.queries*e.batch, size))
		if !e.batched {
			if needWeights {
				weights = weights.Squeeze(0)
			}
			return [2]*torch.Tensor{output, weights}
		}
		output = output.View(e.queries, e.batch, output.Size(1))
		if m.batchFirst {
			output = output.Transpose(1, 0)
		}
		return [2]*torch.Tensor{output, weights}
	})
}

func scores(query, key, bias *torch.Tensor) *torch.Tensor {
	if bias == nil {
		return query.Bmm(key.Transpose(-2, -1))
	}
	return aten.Baddbmm(bias, query, key.Transpose(-2, -1))
}

// project returns queries, keys and values as [length, batch, size], with one product for those
// that come from the same tensor.
func (m *MultiheadAttention) project(query, key, value *torch.Tensor, e extent) [3]*torch.Tensor {
	size := m.sizes[0]
	arrange := func(x *torch.Tensor) *torch.Tensor {
		switch {
		case !e.batched:
			return x.Unsqueeze(1)
		case m.batchFirst:
			return x.Transpose(1, 0)
		}
		return x
	}
	split := func(t *torch.Tensor, sizes ...int) []*torch.Tensor {
		if t == nil {
			return make([]*torch.Tensor, len(sizes))
		}
		return t.SplitWithSizes(sizes, 0)
	}
	unpack := func(x *torch.Tensor, parts int) *torch.Tensor {
		return x.Unflatten(-1, []int{parts, size}).Permute(2, 0, 1, 3).Contiguous()
	}
	packed := m.InProjWeight != nil && key == value && e.batched
	switch {
	case packed && query == key:
		all := unpack(linear(arrange(query), m.InProjWeight, m.InProjBias), 3)
		return [3]*torch.Tensor(all.Unbind(0))
	case packed:
		query, key = arrange(query), arrange(key)
		w, b := split(m.InProjWeight, size, 2*size), split(m.InProjBias, size, 2*size)
		q := linear(query, w[0], b[0])
		kv := unpack(linear(key, w[1], b[1]), 2).Unbind(0)
		return [3]*torch.Tensor{q, kv[0], kv[1]}
	}
	query, key, value = arrange(query), arrange(key), arrange(value)
	w := []*torch.Tensor{m.QProjWeight, m.KProjWeight, m.VProjWeight}
	if m.InProjWeight != nil {
		w = split(m.InProjWeight, size, size, size)
	}
	b := split(m.InProjBias, size, size, size)
	return [3]*torch.Tensor{linear(query, w[0], b[0]), linear(key, w[1], b[1]), linear(value, w[2], b[2])}
}

// bias returns what the masks add to the scores, as [1 or batch × heads, 1 or queries, keys], or nil.
func (m masks) bias(query *torch.Tensor, e extent, heads int) (sum *torch.Tensor) {
	add := func(mask *torch.Tensor) {
		if dtype := mask.DType(); dtype == torch.Bool {
			mask = mask.ZerosLike(query.DType()).MaskedFillScalarInPlace(mask, math.Inf(-1))
		} else if !dtype.IsFloatingPoint() {
			native.Fail("MultiheadAttention: a mask must be bool or floating-point, not %s", dtype)
		}
		if sum != nil {
			mask = sum.Add(mask)
		}
		sum = mask
	}
	if m.causal {
		offset := 0
		if m.atEnd {
			offset = causalOffset("MultiheadAttention", e.queries, e.keys)
		}
		add(torch.Ones([]int{1, e.queries, e.keys}, torch.Bool, query.Device()).Triu(torch.Arg("diagonal", offset+1)))
	}
	if m.pairs != nil {
		switch shape, each := m.pairs.Shape(), []int{e.batch * heads, e.queries, e.keys}; {
		case slices.Equal(shape, each[1:]):
			add(m.pairs.Unsqueeze(0))
		case slices.Equal(shape, each):
			add(m.pairs)
		default:
			native.Fail("MultiheadAttention: the mask has shape %v, but must be %v or %v", shape, each[1:], each)
		}
	}
	if m.padding != nil {
		want := []int{e.batch, e.keys}
		if !e.batched {
			want = want[1:]
		}
		if shape := m.padding.Shape(); !slices.Equal(shape, want) {
			native.Fail("MultiheadAttention: the padding mask has shape %v, but must be %v", shape, want)
		}
		add(m.padding.Reshape(e.batch, 1, 1, e.keys).Expand(-1, heads, -1, -1).Reshape(e.batch*heads, 1, e.keys))
	}
	return sum
}
