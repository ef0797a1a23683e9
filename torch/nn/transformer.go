package nn

import (
	"github.com/gallop-ml/gallop/torch"
)

// blueprint holds the settings that both kinds of transformer layer have.
type blueprint struct {
	size, heads, width          int
	dropout, eps                float64
	batchFirst, normFirst, bias bool
	activation                  Layer
	factory                     factory
}

func newBlueprint(name string, size, heads int, options []Option) blueprint {
	s := settings{of: name, options: options}
	b := blueprint{
		size:       size,
		heads:      heads,
		width:      setting(&s, "WithFeedForward", 2048),
		dropout:    s.dropout(0.1),
		eps:        s.eps(1e-5),
		batchFirst: setting(&s, "WithBatchFirst", false),
		normFirst:  setting(&s, "WithNormFirst", false),
		bias:       setting(&s, "WithBias", true),
		activation: *setting(&s, "WithActivation", new(Layer(NewReLU()))),
		factory:    s.factory(),
	}
	s.finish()
	s.checkHeads(size, heads)
	s.atLeast(1, "WithFeedForward", b.width)
	if b.activation == nil {
		s.fail("WithActivation is nil")
	}
	return b
}

func (b blueprint) attention() *MultiheadAttention {
	return NewMultiheadAttention(b.size, b.heads, b.factory.options(WithDropout(b.dropout), WithBias(b.bias), WithBatchFirst(b.batchFirst))...)
}

func (b blueprint) linear(in, out int) *Linear {
	return NewLinear(in, out, b.factory.options(WithBias(b.bias))...)
}

func (b blueprint) norm() *LayerNorm {
	return NewLayerNorm(b.size, b.factory.options(WithEps(b.eps), WithBias(b.bias))...)
}

// residual adds a block's output to its input.
func residual(x *torch.Tensor, normFirst bool, norm *LayerNorm, drop *Dropout, block Func) *torch.Tensor {
	return torch.Tidy(func() *torch.Tensor {
		if normFirst {
			return x.Add(drop.Forward(block(norm.Forward(x))))
		}
		return norm.Forward(x.Add(drop.Forward(block(x))))
	})
}

func selfAttention(m *MultiheadAttention, hide masks) Func {
	return func(x *torch.Tensor) *torch.Tensor { return m.Forward(x, x, x, hide.options()...) }
}

func feedForward(layers ...Layer) Func {
	return func(x *torch.Tensor) *torch.Tensor { return inSequence(layers, x) }
}

// TransformerEncoderLayer is self-attention and a feed-forward block, each with a residual connection.
type TransformerEncoderLayer struct {
	Hooks
	SelfAttn           *MultiheadAttention
	Linear1            *Linear
	Dropout            *Dropout
	Linear2            *Linear
	Norm1, Norm2       *LayerNorm
	Dropout1, Dropout2 *Dropout
	Activation         Layer

	normFirst bool
}

// NewTransformerEncoderLayer returns a layer of size features. It takes [WithFeedForward],
// [WithDropout] (0.1), [WithActivation], [WithBatchFirst], [WithNormFirst], [WithEps] and [WithBias].
func NewTransformerEncoderLayer(size, heads int, options ...Option) *TransformerEncoderLayer {
	b := newBlueprint("NewTransformerEncoderLayer", size, heads, options)
	return &TransformerEncoderLayer{
		SelfAttn: b.attention(),
		Linear1:  b.linear(size, b.width), Linear2: b.linear(b.width, size),
		Norm1: b.norm(), Norm2: b.norm(),
		Dropout: NewDropout(b.dropout), Dropout1: NewDropout(b.dropout), Dropout2: NewDropout(b.dropout),
		Activation: b.activation, normFirst: b.normFirst,
	}
}

// Forward takes the shapes and options of [MultiheadAttention.Forward].
func (l *TransformerEncoderLayer) Forward(x *torch.Tensor, options ...Option) *torch.Tensor {
	return runLayerAll(l, tensors{x}, options, func(in tensors, options []Option) tensors {
		return tensors{l.forward(in[0], options)}
	})[0]
}

func (l *TransformerEncoderLayer) forward(x *torch.Tensor, options []Option) *torch.Tensor {
	s := settings{of: "TransformerEncoderLayer", options: options}
	hide := s.masks()
	s.finish()
	x = residual(x, l.normFirst, l.Norm1, l.Dropout1, selfAttention(l.SelfAttn, hide))
	defer x.Free()
	return residual(x, l.normFirst, l.Norm2, l.Dropout2, feedForward(l.Linear1, l.Activation, l.Dropout, l.Linear2))
}

// TransformerDecoderLayer is a [TransformerEncoderLayer] that also attends to an encoder's output.
type TransformerDecoderLayer struct {
	Hooks
	SelfAttn, MultiheadAttn      *MultiheadAttention
	Linear1                      *Linear
	Dropout                      *Dropout
	Linear2                      *Linear
	Norm1, Norm2, Norm3          *LayerNorm
	Dropout1, Dropout2, Dropout3 *Dropout
	Activation                   Layer

	normFirst bool
}

// NewTransformerDecoderLayer takes what [NewTransformerEncoderLayer] does.
func NewTransformerDecoderLayer(size, heads int, options ...Option) *TransformerDecoderLayer {
	b := newBlueprint("NewTransformerDecoderLayer", size, heads, options)
	return &TransformerDecoderLayer{
		SelfAttn: b.attention(), MultiheadAttn: b.attention(),
		Linear1: b.linear(size, b.width), Linear2: b.linear(b.width, size),
		Norm1: b.norm(), Norm2: b.norm(), Norm3: b.norm(),
		Dropout: NewDropout(b.dropout), Dropout1: NewDropout(b.dropout),
		Dropout2: NewDropout(b.dropout), Dropout3: NewDropout(b.dropout),
		Activation: b.activation, normFirst: b.normFirst,
	}
}

// Forward takes [WithCausal], [WithMask] and [WithPaddingMask] for x, and [WithMemoryMask] and
// [WithMemoryPaddingMask] for the memory. As in PyTorch, it is not causal unless told to be.
func (l *TransformerDecoderLayer) Forward(x, memory *torch.Tensor, options ...Option) *torch.Tensor {
	return runLayerAll(l, tensors{x, memory}, options, func(in tensors, options []Option) tensors {
		return tensors{l.forward(in[0], in[1], options)}
	})[0]
}

func (l *TransformerDecoderLayer) forward(x, memory *torch.Tensor, options []Option) *torch.Tensor {
	s := settings{of: "TransformerDecoderLayer", options: options}
	hide, hideMemory := s.masks(), masks{pairs: s.tensor("WithMemoryMask"), padding: s.tensor("WithMemoryPaddingMask")}
	s.finish()
	x = residual(x, l.normFirst, l.Norm1, l.Dropout1, selfAttention(l.SelfAttn, hide))
	defer x.Free()
	x = residual(x, l.normFirst, l.Norm2, l.Dropout2, func(x *torch.Tensor) *torch.Tensor {
		return l.MultiheadAttn.Forward(x, memory, memory, hideMemory.options()...)
	})
	defer x.Free()
	return residual(x, l.normFirst, l.Norm3, l.Dropout3, feedForward(l.Linear1, l.Activation, l.Dropout, l.Linear2))
}

// TransformerEncoder is a stack of encoder layers.
type TransformerEncoder struct {
	Layers []*TransformerEncoderLayer
	Norm   Layer // applied last, or nil
}

// NewTransformerEncoder stacks count copies of a layer, which start with equal weights, as in
// PyTorch. The norm may be nil.
func NewTransformerEncoder(layer *TransformerEncoderLayer, count int, norm Layer) *TransformerEncoder {
	return &TransformerEncoder{clones("NewTransformerEncoder", layer, count), norm}
}

// Forward passes its options to each layer.
func (e *TransformerEncoder) Forward(x *torch.Tensor, options ...Option) *torch.Tensor {
	return runLayerAll(e, tensors{x}, options, func(in tensors, options []Option) tensors {
		each := func(l *TransformerEncoderLayer, x *torch.Tensor) *torch.Tensor { return l.Forward(x, options...) }
		return tensors{runStack(in[0], e.Layers, e.Norm, each)}
	})[0]
}

// TransformerDecoder is a stack of decoder layers.
type TransformerDecoder struct {
	Layers []*TransformerDecoderLayer
	Norm   Layer // applied last, or nil
}

// NewTransformerDecoder is [NewTransformerEncoder] for decoder layers.
func NewTransformerDecoder(layer *TransformerDecoderLayer, count int, norm Layer) *TransformerDecoder {
	return &TransformerDecoder{clones("NewTransformerDecoder", layer, count), norm}
}

// Forward passes the memory and its options to each layer.
func (d *TransformerDecoder) Forward(x, memory *torch.Tensor, options ...Option) *torch.Tensor {
	return runLayerAll(d, tensors{x, memory}, options, func(in tensors, options []Option) tensors {
		each := func(l *TransformerDecoderLayer, x *torch.Tensor) *torch.Tensor {
			return l.Forward(x, in[1], options...)
		}
		return tensors{runStack(in[0], d.Layers, d.Norm, each)}
	})[0]
}

func clones[L any](name string, layer L, count int) []L {
	(&settings{of: name}).atLeast(1, "the number of layers", count)
	layers := make([]L, count)
	for i := range layers {
		layers[i] = Clone(layer)
	}
	return layers
}

func runStack[L any](x *torch.Tensor, layers []L, norm Layer, forward func(L, *torch.Tensor) *torch.Tensor) *torch.Tensor {
	return torch.Tidy(func() *torch.Tensor {
		y := x
		for i, layer := range layers {
			input := y
			y = forward(layer, input)
			if i > 0 {
				input.Free()
			}
		}
		if norm != nil {
			y = norm.Forward(y)
		}
		return distinctFrom(x, y)
	})
}
