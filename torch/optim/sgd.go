package optim

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

const momentumSlot = "momentum_buffer"

var fusedSGD = native.NewFunc("optim.sgd")

// NewSGD returns stochastic gradient descent. It takes [Momentum], [Dampening], [Nesterov],
// [WeightDecay] and [Maximize], and sparse gradients unless there is weight decay.
func NewSGD(params []torch.NamedTensor, lr float64, options ...Option) *Standard {
	return newStandard(algorithm{
		name:     "SGD",
		options:  []string{"Momentum", "Dampening", "Nesterov", "WeightDecay", "Maximize"},
		optional: []string{momentumSlot},
		prepare: func(g *Group, param *torch.Tensor, s slots) {
			if g.Momentum != 0 && g.Dampening == 0 {
				ensure(s, param, momentumSlot)
			}
		},
		update: updateSGD,
		fused: func(g *Group, b *batch, skip *torch.Tensor) {
			fusedSGD.Call(b.params, b.column(momentumSlot, g.Momentum != 0), skip,
				g.WeightDecay, g.Momentum, g.LR, g.Dampening, g.Nesterov, g.Maximize)
		},
		declines:    declinesSGD,
		takesSparse: func(g *Group) bool { return g.WeightDecay == 0 },
	}, params, lr, options)
}

func declinesSGD(g *Group, kind int, s slots) bool {
	// Up to libtorch 2.13, the CPU kernel silently leaves most elements of a 16-bit tensor as they were.
	if kind == cpuKind(torch.BFloat16) || kind == cpuKind(torch.Float16) {
		return true
	}
	// The first momentum is the whole gradient. Without dampening a buffer of zeros gives just that,
	// however many steps are skipped first. With it, the host must know which step is the first.
	return g.Momentum != 0 && g.Dampening != 0 && s[momentumSlot] == nil
}

func updateSGD(g *Group, param, grad *torch.Tensor, s slots, _ float64) {
	grad = decayed(g, param, grad)
	if g.Momentum != 0 {
		grad = grad.ToDense() // a sparse buffer would fill up anyway, and could not be saved
		buffer := s[momentumSlot]
		if buffer == nil {
			buffer = grad.Clone().Keep()
			s[momentumSlot] = buffer
		} else {
			buffer.MulScalarInPlace(g.Momentum).AddInPlace(grad, alpha(1-g.Dampening))
		}
		if g.Nesterov {
			grad = grad.Add(buffer, alpha(g.Momentum))
		} else {
			grad = buffer
		}
	}
	param.AddInPlace(grad, alpha(-g.LR))
}
