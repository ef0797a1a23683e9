package optim

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

const (
	meanSlot      = "exp_avg"
	squareSlot    = "exp_avg_sq"
	maxSquareSlot = "max_exp_avg_sq"
)

var fusedAdam = native.NewFunc("optim.adam")

// NewAdam returns Adam. It takes [Betas], [Eps], [AMSGrad], [WeightDecay] and [Maximize].
func NewAdam(params []torch.NamedTensor, lr float64, options ...Option) *Standard {
	return newStandard(adam{decoupled: false}.algorithm("Adam", 0), params, lr, options)
}

// NewAdamW returns Adam with decoupled weight decay, by default 0.01. It takes Adam's options.
func NewAdamW(params []torch.NamedTensor, lr float64, options ...Option) *Standard {
	return newStandard(adam{decoupled: true}.algorithm("AdamW", 0.01), params, lr, options)
}

type adam struct{ decoupled bool }

func (a adam) algorithm(name string, decay float64) algorithm {
	return algorithm{
		name:     name,
		defaults: Group{Beta1: 0.9, Beta2: 0.999, Eps: 1e-8, WeightDecay: decay},
		options:  []string{"Betas", "Eps", "AMSGrad", "WeightDecay", "Maximize"},
		required: []string{stepSlot, meanSlot, squareSlot},
		optional: []string{maxSquareSlot},
		prepare: func(g *Group, param *torch.Tensor, s slots) {
			ensure(s, param, stepSlot, meanSlot, squareSlot)
			if g.AMSGrad {
				ensure(s, param, maxSquareSlot)
			}
		},
		update: a.update,
		fused: func(g *Group, b *batch, skip *torch.Tensor) {
			fusedAdam.Call(b.params, b.column(meanSlot, true), b.column(squareSlot, true),
				b.column(maxSquareSlot, g.AMSGrad), b.column(stepSlot, true), skip,
				g.LR, g.Beta1, g.Beta2, g.WeightDecay, g.Eps, g.Maximize, a.decoupled)
		},
	}
}

func (a adam) update(g *Group, param, grad *torch.Tensor, s slots, step float64) {
	if !a.decoupled {
		grad = decayed(g, param, grad)
	} else if g.WeightDecay != 0 {
		param.MulScalarInPlace(1 - float64(g.LR*g.WeightDecay))
	}
	grad = asReal(grad)
	mean := asReal(s[meanSlot]).LerpScalarInPlace(grad, 1-g.Beta1)
	square := asReal(s[squareSlot]).MulScalarInPlace(g.Beta2).AddcmulInPlace(grad, grad, value(1-g.Beta2))
	if g.AMSGrad {
		largest := asReal(s[maxSquareSlot])
		square = largest.CopyInPlace(largest.Maximum(square))
	}
	divisor := square.Sqrt().DivScalarInPlace(pow(1-pow(g.Beta2, step), 0.5)).AddScalarInPlace(g.Eps)
	asReal(param).AddcdivInPlace(mean, divisor, value(-g.LR/(1-pow(g.Beta1, step))))
}
