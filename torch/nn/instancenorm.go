package nn

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var opInstanceNorm = native.NewOp("aten::instance_norm")

// InstanceNorm normalises each channel of each sample over the further dimensions. It stands for PyTorch's
// InstanceNorm1d, 2d and 3d.
type InstanceNorm struct {
	Hooks
	Mode
	Weight, Bias *torch.Tensor // [channels], or nil

	RunningMean       *torch.Tensor `nn:",buffer"`
	RunningVar        *torch.Tensor `nn:",buffer"`
	NumBatchesTracked *torch.Tensor `nn:",buffer"` // which stays 0, as in PyTorch

	channels      int
	momentum, eps float64
}

// NewInstanceNorm returns a layer for [batch, channels, ...] inputs. It takes [WithEps] (1e-5), [WithMomentum],
// [WithBias], and [WithAffine] and [WithTrackRunningStats], which here are off by default.
func NewInstanceNorm(channels int, options ...Option) *InstanceNorm {
	s := settings{of: "NewInstanceNorm", options: options}
	s.atLeast(1, "the number of channels", channels)
	n := &InstanceNorm{channels: channels, eps: s.eps(1e-5), momentum: s.between(0, 1, "WithMomentum", setting(&s, "WithMomentum", 0.1))}
	affine, bias := setting(&s, "WithAffine", false), setting(&s, "WithBias", true)
	track, f := setting(&s, "WithTrackRunningStats", false), s.factory()
	s.finish()
	if affine {
		n.Weight = f.full(1, channels)
	}
	if affine && bias {
		n.Bias = f.full(0, channels)
	}
	if track {
		n.RunningMean, n.RunningVar, n.NumBatchesTracked = f.runningStatistics(channels)
	}
	return n
}

// Forward normalises x by its own statistics, or in evaluation mode by the running ones if there are any.
func (n *InstanceNorm) Forward(x *torch.Tensor) *torch.Tensor {
	return runLayer(n, (*InstanceNorm).forward, x)
}

func (n *InstanceNorm) forward(x *torch.Tensor) *torch.Tensor {
	shape := shapeWithChannels("InstanceNorm", x, n.channels)
	ownStats := n.Training() || n.RunningMean == nil
	if len(shape) == 2 || ownStats && product(shape[2:]) == 1 {
		native.Fail("InstanceNorm: an input of shape %v has one value a channel in each sample, and so no variance", shape)
	}
	return call(opInstanceNorm, x, n.Weight, n.Bias, n.RunningMean, n.RunningVar, ownStats, n.momentum, n.eps, true)
}
