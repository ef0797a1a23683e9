package nn

import (
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

// bind makes a layer of an operator. These layers are for a Sequential: elsewhere, call x.ReLU().
func bind(op func(*torch.Tensor, ...torch.Option) *torch.Tensor, options ...torch.Option) Func {
	return func(x *torch.Tensor) *torch.Tensor { return op(x, options...) }
}

// NewIdentity returns a layer that changes nothing.
func NewIdentity() Func { return func(x *torch.Tensor) *torch.Tensor { return x } }

// NewFlatten returns a layer that joins all dimensions after the first. It takes [WithDims].
func NewFlatten(options ...Option) Func {
	s := settings{of: "NewFlatten", options: options}
	dims := setting(&s, "WithDims", [2]int{1, -1})
	s.finish()
	return func(x *torch.Tensor) *torch.Tensor { return x.Flatten(dims[0], torch.Arg("end_dim", dims[1])) }
}

// NewReLU returns the layer max(x, 0).
func NewReLU() Func { return bind((*torch.Tensor).ReLU) }

// NewReLU6 returns the layer min(max(x, 0), 6).
func NewReLU6() Func { return bind(aten.ReLU6) }

// NewLeakyReLU returns a ReLU with a slope below zero. It takes [WithNegativeSlope] (0.01).
func NewLeakyReLU(options ...Option) Func {
	s := settings{of: "NewLeakyReLU", options: options}
	slope := setting(&s, "WithNegativeSlope", 0.01)
	s.finish()
	return bind(aten.LeakyReLU, torch.Arg("negative_slope", slope))
}

// NewELU returns the layer that is x above zero, and α(eˣ - 1) below. It takes [WithAlpha].
func NewELU(options ...Option) Func {
	s := settings{of: "NewELU", options: options}
	alpha := setting(&s, "WithAlpha", 1.0)
	s.finish()
	return bind(aten.ELU, torch.Arg("alpha", alpha))
}

// NewSELU returns the scaled ELU of self-normalising networks.
func NewSELU() Func { return bind(aten.SELU) }

// NewGELU returns the layer x·Φ(x). It takes [WithApproximate].
func NewGELU(options ...Option) Func {
	s := settings{of: "NewGELU", options: options}
	formula := setting(&s, "WithApproximate", "none")
	s.finish()
	s.oneOf("WithApproximate", formula, "none", "tanh")
	return bind((*torch.Tensor).GELU, torch.Arg("approximate", formula))
}

// NewSiLU returns the layer x·sigmoid(x).
func NewSiLU() Func { return bind((*torch.Tensor).SiLU) }

// NewMish returns the layer x·tanh(softplus(x)).
func NewMish() Func { return bind(aten.Mish) }

// NewSoftplus returns the layer log(1 + exp(βx))/β. It takes [WithBeta] and [WithThreshold].
func NewSoftplus(options ...Option) Func {
	s := settings{of: "NewSoftplus", options: options}
	beta, threshold := setting(&s, "WithBeta", 1.0), setting(&s, "WithThreshold", 20.0)
	s.finish()
	return bind(aten.Softplus, torch.Arg("beta", beta), torch.Arg("threshold", threshold))
}

// NewSigmoid returns the layer 1/(1 + e⁻ˣ).
func NewSigmoid() Func { return bind((*torch.Tensor).Sigmoid) }

// NewTanh returns the layer tanh(x).
func NewTanh() Func { return bind((*torch.Tensor).Tanh) }

// NewHardsigmoid returns the layer relu6(x + 3)/6.
func NewHardsigmoid() Func { return bind(aten.Hardsigmoid) }

// NewHardswish returns the layer x·relu6(x + 3)/6.
func NewHardswish() Func { return bind(aten.Hardswish) }

// NewGLU returns a layer that gates the first half of a dimension by the sigmoid of the second.
func NewGLU(dim int) Func { return bind(aten.GLU, torch.Dim(dim)) }

// NewSoftmax returns a layer that makes probabilities along a dimension.
func NewSoftmax(dim int) Func { return func(x *torch.Tensor) *torch.Tensor { return x.Softmax(dim) } }

// NewLogSoftmax returns a layer that makes log-probabilities along a dimension.
func NewLogSoftmax(dim int) Func {
	return func(x *torch.Tensor) *torch.Tensor { return x.LogSoftmax(dim) }
}

// PReLU is a leaky ReLU that learns its slope.
type PReLU struct {
	Weight *torch.Tensor // [slopes]
}

// NewPReLU returns a layer with one slope, or with one for each channel. It takes
// [WithNegativeSlope], where they start (0.25).
func NewPReLU(slopes int, options ...Option) *PReLU {
	s := settings{of: "NewPReLU", options: options}
	slope, f := setting(&s, "WithNegativeSlope", 0.25), s.factory()
	s.finish()
	s.atLeast(1, "the number of slopes", slopes)
	return &PReLU{f.full(slope, slopes)}
}

// Forward applies the activation.
func (p *PReLU) Forward(x *torch.Tensor) *torch.Tensor { return runLayer(p, (*PReLU).forward, x) }

func (p *PReLU) forward(x *torch.Tensor) *torch.Tensor { return aten.PReLU(x, p.Weight) }
