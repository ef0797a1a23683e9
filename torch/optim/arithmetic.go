package optim

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// This package rounds as Python does. Besides pow and cos from the C library, that takes a float64
// conversion around each product that is then added to: without one, Go may fuse the two.

var (
	cPow       = native.NewFunc("optim.pow")
	cCos       = native.NewFunc("optim.cos")
	viewAsReal = native.NewOp("aten::view_as_real")
)

func pow(base, exponent float64) float64 { return cPow.Call(base, exponent).Float(0) }

func cos(angle float64) float64 { return cCos.Call(angle).Float(0) }

// alpha scales the tensor that is added, and value the product or quotient that is.
func alpha(factor float64) torch.Option { return torch.Arg("alpha", factor) }
func value(factor float64) torch.Option { return torch.Arg("value", factor) }

// asReal views a complex tensor as pairs of real numbers, which get moments of their own.
func asReal(t *torch.Tensor) *torch.Tensor {
	if !t.DType().IsComplex() {
		return t
	}
	return (*torch.Tensor)(viewAsReal.Call(t).Tensor(0))
}

// decayed returns the gradient with the group's weight decay added.
func decayed(g *Group, param, grad *torch.Tensor) *torch.Tensor {
	if g.WeightDecay == 0 {
		return grad
	}
	return grad.Add(param, alpha(g.WeightDecay))
}
