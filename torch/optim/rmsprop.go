package optim

import "github.com/gallop-ml/gallop/torch"

const (
	squareAverageSlot = "square_avg"
	gradAverageSlot   = "grad_avg"
)

// NewRMSprop returns RMSprop. It takes [Alpha], [Eps], [Momentum], [Centered], [WeightDecay] and
// [Maximize]. libtorch has no fused kernel for it.
func NewRMSprop(params []torch.NamedTensor, lr float64, options ...Option) *Standard {
	return newStandard(algorithm{
		name:     "RMSprop",
		defaults: Group{Alpha: 0.99, Eps: 1e-8},
		options:  []string{"Alpha", "Eps", "Momentum", "Centered", "WeightDecay", "Maximize"},
		required: []string{stepSlot, squareAverageSlot},
		optional: []string{momentumSlot, gradAverageSlot},
		prepare: func(g *Group, param *torch.Tensor, s slots) {
			ensure(s, param, stepSlot, squareAverageSlot)
			if g.Momentum != 0 {
				ensure(s, param, momentumSlot)
			}
			if g.Centered {
				ensure(s, param, gradAverageSlot)
			}
		},
		update: updateRMSprop,
	}, params, lr, options)
}

func updateRMSprop(g *Group, param, grad *torch.Tensor, s slots, _ float64) {
	grad = asReal(decayed(g, param, grad))
	square := asReal(s[squareAverageSlot]).MulScalarInPlace(g.Alpha).AddcmulInPlace(grad, grad, value(1-g.Alpha))
	var divisor *torch.Tensor
	if g.Centered {
		mean := asReal(s[gradAverageSlot]).LerpScalarInPlace(grad, 1-g.Alpha)
		divisor = square.Addcmul(mean, mean, value(-1)).SqrtInPlace()
	} else {
		divisor = square.Sqrt()
	}
	divisor.AddScalarInPlace(g.Eps)
	if g.Momentum != 0 {
		buffer := asReal(s[momentumSlot]).MulScalarInPlace(g.Momentum).AddcdivInPlace(grad, divisor)
		asReal(param).AddInPlace(buffer, alpha(-g.LR))
	} else {
		asReal(param).AddcdivInPlace(grad, divisor, value(-g.LR))
	}
}
