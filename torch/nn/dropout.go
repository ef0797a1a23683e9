package nn

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

// Dropout zeroes random parts of its input in training mode, and scales the rest by 1/(1-P).
type Dropout struct {
	Hooks
	Mode
	P float64

	channels bool
}

// NewDropout returns a layer that zeroes each element with probability p.
func NewDropout(p float64) *Dropout {
	return &Dropout{P: (&settings{of: "NewDropout"}).between(0, 1, "the probability", p)}
}

// NewChannelDropout returns a layer that zeroes whole channels of [batch, channels, ...] inputs. It
// stands for PyTorch's Dropout1d, 2d and 3d.
func NewChannelDropout(p float64) *Dropout {
	return &Dropout{P: (&settings{of: "NewChannelDropout"}).between(0, 1, "the probability", p), channels: true}
}

// Forward draws from the default generator of x's device.
func (d *Dropout) Forward(x *torch.Tensor) *torch.Tensor {
	return runLayer(d, (*Dropout).forward, x)
}

func (d *Dropout) forward(x *torch.Tensor) *torch.Tensor {
	if d.channels {
		return aten.FeatureDropout(x, d.P, d.Training())
	}
	return Drop(x, d.P, d.Training())
}

// Drop is [Dropout] as a function.
func Drop(x *torch.Tensor, p float64, training bool) *torch.Tensor {
	if !(p >= 0 && p <= 1) {
		native.Fail("Drop: the probability must be from 0 to 1, not %v", p)
	}
	return aten.Dropout(x, p, training)
}
