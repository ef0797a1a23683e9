package nn

import (
	"math"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/torch"
)

var (
	opBatchNorm = native.NewOp("aten::batch_norm")
	opLayerNorm = native.NewOp("aten::layer_norm")
	opGroupNorm = native.NewOp("aten::group_norm")
	opRMSNorm   = native.NewOp("aten::rms_norm")
)

// BatchNorm normalises each channel over the batch and any further dimensions. It stands for
// PyTorch's BatchNorm1d, 2d and 3d.
type BatchNorm struct {
	Hooks
	Mode
	Weight, Bias *torch.Tensor // [channels], or nil

	RunningMean       *torch.Tensor `nn:",buffer"`
	RunningVar        *torch.Tensor `nn:",buffer"`
	NumBatchesTracked *torch.Tensor `nn:",buffer"`

	channels      int
	momentum, eps float64
	cumulative    bool
}

// NewBatchNorm returns a layer for [batch, channels, ...] inputs. It takes [WithEps] (1e-5),
// [WithMomentum], [WithCumulativeAverage], [WithTrackRunningStats], [WithAffine] and [WithBias].
func NewBatchNorm(channels int, options ...Option) *BatchNorm {
	s := settings{of: "NewBatchNorm", options: options}
	s.atLeast(1, "the number of channels", channels)
	b := &BatchNorm{
		channels:   channels,
		eps:        s.positive("WithEps", setting(&s, "WithEps", 1e-5)),
		momentum:   s.between(0, 1, "WithMomentum", setting(&s, "WithMomentum", 0.1)),
		cumulative: setting(&s, "WithCumulativeAverage", false),
	}
	track, f := setting(&s, "WithTrackRunningStats", true), s.factory()
	b.Weight, b.Bias = s.finishAffine(f, channels)
	if track {
		b.RunningMean, b.RunningVar, b.NumBatchesTracked = f.runningStatistics(channels)
	}
	return b
}

func (f factory) runningStatistics(channels int) (mean, variance, count *torch.Tensor) {
	return f.empty(channels).ZeroInPlace(), f.empty(channels).FillScalarInPlace(1), torch.Zeros([]int{}, torch.Int64, f.device).Keep()
}

// finishAffine reads a normalisation's last options, and makes the weight and bias that they ask for.
func (s *settings) finishAffine(f factory, shape ...int) (weight, bias *torch.Tensor) {
	affine, hasBias := setting(s, "WithAffine", true), setting(s, "WithBias", true)
	s.finish()
	if affine {
		weight = f.full(1, shape...)
	}
	if affine && hasBias {
		bias = f.full(0, shape...)
	}
	return weight, bias
}

func (s *settings) eps(fallback float64) float64 {
	return s.between(0, math.Inf(1), "WithEps", setting(s, "WithEps", fallback))
}

// Forward normalises x. In training mode it uses the batch's statistics, and updates the running ones.
func (b *BatchNorm) Forward(x *torch.Tensor) *torch.Tensor {
	return runLayer(b, (*BatchNorm).forward, x)
}

func (b *BatchNorm) forward(x *torch.Tensor) *torch.Tensor {
	shape := shapeWithChannels("BatchNorm", x, b.channels)
	ownStats := b.Training() || b.RunningMean == nil
	if ownStats && product(shape) == b.channels {
		native.Fail("BatchNorm: an input of shape %v has one value a channel, and so no variance: use a larger batch, or Eval", shape)
	}
	momentum := b.count()
	return call(opBatchNorm, x, b.Weight, b.Bias, b.RunningMean, b.RunningVar, ownStats, momentum, b.eps, true)
}

func init() { private.ProvideCountBatch(countBatch) }

func countBatch(batchNorm any, x *torch.Tensor) (momentum, eps float64) {
	b := batchNorm.(*BatchNorm)
	shapeWithChannels("BatchNorm", x, b.channels)
	return b.count(), b.eps
}

func (b *BatchNorm) count() (momentum float64) {
	if !b.Training() || b.NumBatchesTracked == nil {
		return b.momentum
	}
	b.NumBatchesTracked.AddScalarInPlace(1)
	if b.cumulative {
		return 1 / b.NumBatchesTracked.Item()
	}
	return b.momentum
}

func shapeWithChannels(layer string, x *torch.Tensor, channels int) []int {
	if channels == 0 {
		notConstructed(layer)
	}
	shape := x.Shape()
	if len(shape) < 2 || shape[1] != channels {
		native.Fail("%s: the input must be [batch, %d, ...], not %v", layer, channels, shape)
	}
	return shape
}

// LayerNorm gives the last dimensions a mean of 0 and a variance of 1.
type LayerNorm struct {
	Hooks
	Weight, Bias *torch.Tensor // or nil

	shape []int
	eps   float64
}

// NewLayerNorm returns a layer for inputs that end in this shape. It takes [WithEps] (1e-5),
// [WithAffine] and [WithBias].
func NewLayerNorm[S Size](shape S, options ...Option) *LayerNorm {
	s := settings{of: "NewLayerNorm", options: options}
	l := &LayerNorm{shape: s.normalizedShape(sizesOf(shape)), eps: s.eps(1e-5)}
	l.Weight, l.Bias = s.finishAffine(s.factory(), l.shape...)
	return l
}

func (s *settings) normalizedShape(shape []int) []int {
	s.atLeast(1, "the number of dimensions", len(shape))
	s.atLeast(1, "a size", shape...)
	return shape
}

// Forward normalises x.
func (l *LayerNorm) Forward(x *torch.Tensor) *torch.Tensor {
	return runLayer(l, (*LayerNorm).forward, x)
}

func (l *LayerNorm) forward(x *torch.Tensor) *torch.Tensor {
	if l.shape == nil {
		notConstructed("LayerNorm")
	}
	return call(opLayerNorm, x, l.shape, l.Weight, l.Bias, l.eps)
}

// RMSNorm divides the last dimensions by their root mean square.
type RMSNorm struct {
	Hooks
	Weight *torch.Tensor // or nil

	shape []int
	eps   any // nil leaves it to the input's dtype
}

// NewRMSNorm returns a layer for inputs that end in this shape. It takes [WithEps] (by default the
// machine epsilon of the type that it computes in) and [WithAffine].
func NewRMSNorm[S Size](shape S, options ...Option) *RMSNorm {
	s := settings{of: "NewRMSNorm", options: options}
	r := &RMSNorm{shape: s.normalizedShape(sizesOf(shape))}
	if eps, given := lookUp[float64](&s, "WithEps"); given {
		r.eps = s.between(0, math.Inf(1), "WithEps", eps)
	}
	affine, f := setting(&s, "WithAffine", true), s.factory()
	s.finish()
	if affine {
		r.Weight = f.full(1, r.shape...)
	}
	return r
}

// Forward normalises x.
func (r *RMSNorm) Forward(x *torch.Tensor) *torch.Tensor {
	return runLayer(r, (*RMSNorm).forward, x)
}

func (r *RMSNorm) forward(x *torch.Tensor) *torch.Tensor {
	if r.shape == nil {
		notConstructed("RMSNorm")
	}
	return call(opRMSNorm, x, r.shape, r.Weight, r.eps)
}

// GroupNorm normalises each sample over groups of channels. With as many groups as channels, it is
// instance normalisation.
type GroupNorm struct {
	Hooks
	Weight, Bias *torch.Tensor // [channels], or nil

	groups, channels int
	eps              float64
}

// NewGroupNorm returns a layer for [batch, channels, ...] inputs. It takes [WithEps] (1e-5),
// [WithAffine] and [WithBias].
func NewGroupNorm(groups, channels int, options ...Option) *GroupNorm {
	s := settings{of: "NewGroupNorm", options: options}
	s.atLeast(1, "the number of groups or channels", groups, channels)
	if channels%groups != 0 {
		s.fail("%d groups do not divide %d channels", groups, channels)
	}
	g := &GroupNorm{groups: groups, channels: channels, eps: s.eps(1e-5)}
	g.Weight, g.Bias = s.finishAffine(s.factory(), channels)
	return g
}

// Forward normalises x.
func (g *GroupNorm) Forward(x *torch.Tensor) *torch.Tensor {
	return runLayer(g, (*GroupNorm).forward, x)
}

func (g *GroupNorm) forward(x *torch.Tensor) *torch.Tensor {
	shapeWithChannels("GroupNorm", x, g.channels)
	return call(opGroupNorm, x, g.groups, g.Weight, g.Bias, g.eps)
}
