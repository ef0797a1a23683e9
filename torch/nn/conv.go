package nn

import (
	"cmp"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Conv is a convolution or a transposed one, over one, two or three dimensions.
//
// Its constructors take [WithStride], [WithPadding], [WithDilation], [WithGroups] and [WithBias].
// The plain ones also take [WithSamePadding] and [WithPaddingMode], and the transposed ones
// [WithOutputPadding].
type Conv struct {
	Hooks
	Weight *torch.Tensor // [out, in/groups, kernel...], or transposed [in, out/groups, kernel...]
	Bias   *torch.Tensor // [out], or nil

	stride, padding, dilation []int
	outputPadding             []int // nil unless transposed
	groups                    int
	same                      bool
	paddingMode               string
	pad                       []int // for a mode other than zeros: both sides, last dimension first
}

// NewConv1d returns a convolution of [batch, in, length] inputs.
func NewConv1d[S Size](in, out int, kernel S, options ...Option) *Conv {
	return newConv("NewConv1d", 1, false, in, out, sizesOf(kernel), options)
}

// NewConv2d returns a convolution of [batch, in, height, width] inputs.
func NewConv2d[S Size](in, out int, kernel S, options ...Option) *Conv {
	return newConv("NewConv2d", 2, false, in, out, sizesOf(kernel), options)
}

// NewConv3d returns a convolution of [batch, in, depth, height, width] inputs.
func NewConv3d[S Size](in, out int, kernel S, options ...Option) *Conv {
	return newConv("NewConv3d", 3, false, in, out, sizesOf(kernel), options)
}

// NewConvTranspose1d returns the transpose of [NewConv1d].
func NewConvTranspose1d[S Size](in, out int, kernel S, options ...Option) *Conv {
	return newConv("NewConvTranspose1d", 1, true, in, out, sizesOf(kernel), options)
}

// NewConvTranspose2d returns the transpose of [NewConv2d].
func NewConvTranspose2d[S Size](in, out int, kernel S, options ...Option) *Conv {
	return newConv("NewConvTranspose2d", 2, true, in, out, sizesOf(kernel), options)
}

// NewConvTranspose3d returns the transpose of [NewConv3d].
func NewConvTranspose3d[S Size](in, out int, kernel S, options ...Option) *Conv {
	return newConv("NewConvTranspose3d", 3, true, in, out, sizesOf(kernel), options)
}

func newConv(name string, rank int, transposed bool, in, out int, kernel []int, options []Option) *Conv {
	s := settings{of: name, options: options}
	kernel = s.spread(rank, 1, "the kernel", kernel)
	c := &Conv{
		stride:   s.sizes("WithStride", rank, 1, 1),
		padding:  s.sizes("WithPadding", rank, 0, 0),
		dilation: s.sizes("WithDilation", rank, 1, 1),
		groups:   setting(&s, "WithGroups", 1),
	}
	if transposed {
		c.outputPadding = s.sizes("WithOutputPadding", rank, 0, 0)
	} else {
		c.readPadding(&s, kernel)
	}
	bias, f := setting(&s, "WithBias", true), s.factory()
	s.finish()
	s.atLeast(1, "the number of channels", in, out)
	s.atLeast(1, "WithGroups", c.groups)
	if in%c.groups != 0 || out%c.groups != 0 {
		s.fail("%d groups do not divide both %d and %d channels", c.groups, in, out)
	}
	shape := []int{out, in / c.groups}
	if transposed {
		shape = []int{in, out / c.groups}
	}
	c.Weight, c.Bias = f.weightAndBias(append(shape, kernel...), out, bias)
	return c
}

func (c *Conv) readPadding(s *settings, kernel []int) {
	c.same = setting(s, "WithSamePadding", false)
	if c.same && (slices.Max(c.stride) > 1 || slices.Max(c.padding) > 0) {
		s.fail("WithSamePadding needs a stride of 1 and no WithPadding")
	}
	c.paddingMode = setting(s, "WithPaddingMode", "zeros")
	if s.oneOf("WithPaddingMode", c.paddingMode, "zeros", "reflect", "replicate", "circular") == 0 {
		return
	}
	for i, size := range slices.Backward(kernel) {
		total := 2 * c.padding[i]
		if c.same {
			total = c.dilation[i] * (size - 1)
		}
		c.pad = append(c.pad, total/2, total-total/2)
	}
}

// ConvSettings are the arguments that a [Conv] was made with. Each slice has one size for each dimension that is convolved.
type ConvSettings struct {
	In, Out, Groups                   int
	Kernel, Stride, Padding, Dilation []int
	SamePadding                       bool // then Padding is zeros
	PaddingMode                       string
	Transposed                        bool
	OutputPadding                     []int // nil unless transposed
}

// Settings returns a copy of the layer's, as for working out an output's length or a causal padding.
func (c *Conv) Settings() ConvSettings {
	if c.stride == nil {
		notConstructed("Conv")
	}
	shape := c.Weight.Shape()
	s := ConvSettings{
		In: shape[1] * c.groups, Out: shape[0], Groups: c.groups, Kernel: shape[2:],
		Stride: slices.Clone(c.stride), Padding: slices.Clone(c.padding), Dilation: slices.Clone(c.dilation),
		SamePadding: c.same, PaddingMode: cmp.Or(c.paddingMode, "zeros"),
		Transposed: c.outputPadding != nil, OutputPadding: slices.Clone(c.outputPadding),
	}
	if s.Transposed {
		s.In, s.Out = s.Out, s.In
	}
	return s
}

var (
	opConv          = byRank("conv", "")
	opConvSame      = byRank("conv", ".padding")
	opConvTranspose = [4]*native.Func{
		1: native.NewOp("aten::conv_transpose1d"),
		2: native.NewOp("aten::conv_transpose2d.input"),
		3: native.NewOp("aten::conv_transpose3d.input"),
	}
)

// Forward convolves x, whose batch dimension may be left out.
func (c *Conv) Forward(x *torch.Tensor) *torch.Tensor {
	return runLayer(c, (*Conv).forward, x)
}

func (c *Conv) forward(x *torch.Tensor) *torch.Tensor {
	rank := len(c.stride)
	if rank == 0 {
		notConstructed("Conv")
	}
	switch {
	case c.outputPadding != nil:
		return call(opConvTranspose[rank], x, c.Weight, c.Bias, c.stride, c.padding, c.outputPadding, c.groups, c.dilation)
	case c.pad != nil:
		x = x.Pad(c.pad, torch.Arg("mode", c.paddingMode))
		defer x.Free()
		return call(opConv[rank], x, c.Weight, c.Bias, c.stride, make([]int, rank), c.dilation, c.groups)
	case c.same:
		return call(opConvSame[rank], x, c.Weight, c.Bias, c.stride, "same", c.dilation, c.groups)
	}
	return call(opConv[rank], x, c.Weight, c.Bias, c.stride, c.padding, c.dilation, c.groups)
}
