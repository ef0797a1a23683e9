package main

import (
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// The codec sends 250 codes a second. Each has 8 numbers of 15 levels, which makes 7.8 kbit/s.
const (
	rate         = 16000
	stride       = 4 // of each of three stages
	hop          = stride * stride * stride
	codeSize     = 8
	highestLevel = 7
)

func normalised(conv *nn.Conv) *nn.Conv {
	nn.InitConstant(conv.Bias, 0) // a random one would drown speech, which is mostly near 0
	nn.WeightNorm(&conv.Weight, 0)
	return conv
}

// conv keeps the length of its input.
func conv(in, out, kernel, dilation int) *nn.Conv {
	return normalised(nn.NewConv1d(in, out, kernel, nn.WithPadding(kernel/2*dilation), nn.WithDilation(dilation)))
}

var strided = []nn.Option{nn.WithStride(stride), nn.WithPadding(stride / 2)}

func down(in, out int) *nn.Conv { return normalised(nn.NewConv1d(in, out, 2*stride, strided...)) }

func up(in, out int) *nn.Conv {
	return normalised(nn.NewConvTranspose1d(in, out, 2*stride, strided...))
}

type residual struct{ Wide, Mix *nn.Conv }

func newResidual(width int) *residual {
	return &residual{conv(width, width/2, 3, 3), conv(width/2, width, 1, 1)}
}

func (r *residual) Forward(x *torch.Tensor) *torch.Tensor {
	return x.Add(r.Mix.Forward(r.Wide.Forward(x).SiLU()))
}

// codec maps sounds of [n, 1, frames] to codes and back. The frames are a multiple of hop.
type codec struct{ Encoder, Decoder *nn.Sequential }

func newCodec(width int) *codec {
	return &codec{
		Encoder: nn.NewSequential(
			down(1, width), newResidual(width),
			down(width, 2*width), newResidual(2*width),
			down(2*width, 4*width), newResidual(4*width),
			conv(4*width, codeSize, 3, 1),
		),
		Decoder: nn.NewSequential(
			conv(codeSize, 4*width, 3, 1),
			newResidual(4*width), up(4*width, 2*width),
			newResidual(2*width), up(2*width, width),
			newResidual(width), up(width, 1),
		),
	}
}

// gain brings speech near the unit variance that the layers' first weights expect.
const gain = 16

func (c *codec) Forward(sound *torch.Tensor) *torch.Tensor {
	codes := quantise(c.Encoder.Forward(sound.MulScalar(gain)))
	return c.Decoder.Forward(codes).To(torch.Float32).DivScalar(gain)
}

// quantise is finite scalar quantisation: it bounds each number, and rounds it to one of a few levels. The gradient
// passes straight through the rounding. Unlike a codebook, it has no entries that can fall out of use.
func quantise(x *torch.Tensor) *torch.Tensor {
	bounded := x.To(torch.Float32).Tanh().MulScalar(highestLevel)
	return bounded.Add(bounded.Round().Sub(bounded).Detach()).DivScalar(highestLevel)
}

// discriminator judges a waveform piece by piece.
type discriminator struct {
	Layers []*nn.Conv
	Output *nn.Conv
}

func newDiscriminator(width int) *discriminator {
	return &discriminator{[]*nn.Conv{down(1, width/2), down(width/2, width), down(width, 2*width)}, conv(2*width, 1, 3, 1)}
}

// Forward returns a score for each hop, which is high if the sound seems real, and each layer's features.
func (d *discriminator) Forward(sound *torch.Tensor) (scores *torch.Tensor, features []*torch.Tensor) {
	x := sound.MulScalar(gain)
	for _, layer := range d.Layers {
		x = layer.Forward(x).LeakyReLU(torch.Arg("negative_slope", 0.2))
		features = append(features, x)
	}
	return d.Output.Forward(x).To(torch.Float32), features
}
