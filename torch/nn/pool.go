package nn

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Pool takes the maximum or the average of windows, over one, two or three dimensions.
//
// The constructors with a kernel take [WithStride], [WithPadding] and [WithCeilMode]. Those for
// the maximum also take [WithDilation], and those for the average [WithCountIncludePad]. The
// adaptive ones choose their windows so that the output has the given size.
type Pool struct {
	Hooks
	apply func(x *torch.Tensor) *torch.Tensor
}

// Forward pools x, whose batch dimension may be left out.
func (p *Pool) Forward(x *torch.Tensor) *torch.Tensor {
	return runLayer(p, (*Pool).forward, x)
}

func (p *Pool) forward(x *torch.Tensor) *torch.Tensor {
	if p.apply == nil {
		notConstructed("Pool")
	}
	return p.apply(x)
}

// NewMaxPool1d returns a layer that takes the maximum over the last dimension.
func NewMaxPool1d[S Size](kernel S, options ...Option) *Pool {
	return newMaxPool("NewMaxPool1d", 1, sizesOf(kernel), options)
}

// NewMaxPool2d returns a layer that takes the maximum over the last two dimensions.
func NewMaxPool2d[S Size](kernel S, options ...Option) *Pool {
	return newMaxPool("NewMaxPool2d", 2, sizesOf(kernel), options)
}

// NewMaxPool3d returns a layer that takes the maximum over the last three dimensions.
func NewMaxPool3d[S Size](kernel S, options ...Option) *Pool {
	return newMaxPool("NewMaxPool3d", 3, sizesOf(kernel), options)
}

// NewAvgPool1d returns a layer that takes the average over the last dimension.
func NewAvgPool1d[S Size](kernel S, options ...Option) *Pool {
	return newAvgPool("NewAvgPool1d", 1, sizesOf(kernel), options)
}

// NewAvgPool2d returns a layer that takes the average over the last two dimensions.
func NewAvgPool2d[S Size](kernel S, options ...Option) *Pool {
	return newAvgPool("NewAvgPool2d", 2, sizesOf(kernel), options)
}

// NewAvgPool3d returns a layer that takes the average over the last three dimensions.
func NewAvgPool3d[S Size](kernel S, options ...Option) *Pool {
	return newAvgPool("NewAvgPool3d", 3, sizesOf(kernel), options)
}

// NewAdaptiveMaxPool1d is [NewMaxPool1d] for a given output size.
func NewAdaptiveMaxPool1d[S Size](output S) *Pool {
	return newAdaptivePool("NewAdaptiveMaxPool1d", opAdaptiveMaxPool, 1, sizesOf(output))
}

// NewAdaptiveMaxPool2d is [NewMaxPool2d] for a given output size.
func NewAdaptiveMaxPool2d[S Size](output S) *Pool {
	return newAdaptivePool("NewAdaptiveMaxPool2d", opAdaptiveMaxPool, 2, sizesOf(output))
}

// NewAdaptiveMaxPool3d is [NewMaxPool3d] for a given output size.
func NewAdaptiveMaxPool3d[S Size](output S) *Pool {
	return newAdaptivePool("NewAdaptiveMaxPool3d", opAdaptiveMaxPool, 3, sizesOf(output))
}

// NewAdaptiveAvgPool1d is [NewAvgPool1d] for a given output size.
func NewAdaptiveAvgPool1d[S Size](output S) *Pool {
	return newAdaptivePool("NewAdaptiveAvgPool1d", opAdaptiveAvgPool, 1, sizesOf(output))
}

// NewAdaptiveAvgPool2d is [NewAvgPool2d] for a given output size.
func NewAdaptiveAvgPool2d[S Size](output S) *Pool {
	return newAdaptivePool("NewAdaptiveAvgPool2d", opAdaptiveAvgPool, 2, sizesOf(output))
}

// NewAdaptiveAvgPool3d is [NewAvgPool3d] for a given output size.
func NewAdaptiveAvgPool3d[S Size](output S) *Pool {
	return newAdaptivePool("NewAdaptiveAvgPool3d", opAdaptiveAvgPool, 3, sizesOf(output))
}

// MaxPool is max pooling as a function, over all that follows [batch, channels].
func MaxPool[S Size](x *torch.Tensor, kernel S, options ...Option) *torch.Tensor {
	return newMaxPool("MaxPool", pooledRank("MaxPool", x), sizesOf(kernel), options).apply(x)
}

// AvgPool is average pooling as a function, over all that follows [batch, channels].
func AvgPool[S Size](x *torch.Tensor, kernel S, options ...Option) *torch.Tensor {
	return newAvgPool("AvgPool", pooledRank("AvgPool", x), sizesOf(kernel), options).apply(x)
}

func pooledRank(name string, x *torch.Tensor) int {
	rank := x.Dim() - 2
	if rank < 1 || rank > 3 {
		native.Fail("%s: the input must be [batch, channels] and one to three more dimensions, not %v", name, x.Shape())
	}
	return rank
}

var (
	opMaxPool         = byRank("max_pool", "")
	opAvgPool         = byRank("avg_pool", "")
	opAdaptiveMaxPool = byRank("adaptive_max_pool", "")
	opAdaptiveAvgPool = byRank("adaptive_avg_pool", "")
)

type window struct {
	kernel, stride, padding []int
	ceilMode                bool
}

func (s *settings) window(rank int, kernel []int) window {
	kernel = s.spread(rank, 1, "the kernel", kernel)
	return window{kernel, s.sizes("WithStride", rank, 1, kernel...), s.sizes("WithPadding", rank, 0, 0), setting(s, "WithCeilMode", false)}
}

func newMaxPool(name string, rank int, kernel []int, options []Option) *Pool {
	s := settings{of: name, options: options}
	w, dilation := s.window(rank, kernel), s.sizes("WithDilation", rank, 1, 1)
	s.finish()
	return &Pool{apply: func(x *torch.Tensor) *torch.Tensor {
		for i, step := range dilation {
			// A window that skips the whole input makes libtorch's backward write out of bounds.
			if step > 1 && w.padding[i] > 0 && x.Size(i-rank) < step {
				native.Fail("max pooling: an input of shape %v is smaller than the dilation, %v", x.Shape(), dilation)
			}
		}
		return call(opMaxPool[rank], x, w.kernel, w.stride, w.padding, dilation, w.ceilMode)
	}}
}

func newAvgPool(name string, rank int, kernel []int, options []Option) *Pool {
	s := settings{of: name, options: options}
	w, countPadding := s.window(rank, kernel), setting(&s, "WithCountIncludePad", true)
	s.finish()
	return &Pool{apply: func(x *torch.Tensor) *torch.Tensor {
		return call(opAvgPool[rank], x, w.kernel, w.stride, w.padding, w.ceilMode, countPadding)
	}}
}

func newAdaptivePool(name string, ops [4]*native.Func, rank int, output []int) *Pool {
	output = (&settings{of: name}).spread(rank, 1, "the output", output)
	return &Pool{apply: func(x *torch.Tensor) *torch.Tensor {
		// The maximum also returns its indices.
		return torch.Tidy(func() *torch.Tensor { return (*torch.Tensor)(ops[rank].Call(x, output).Tensor(0)) })
	}}
}
