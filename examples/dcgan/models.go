package main

import (
	"github.com/gallop-ml/gallop/torch/nn"
)

const (
	side      = 28
	noiseSize = 64
)

var (
	noBias = nn.WithBias(false)
	twice  = []nn.Option{nn.WithStride(2), nn.WithPadding(1), noBias} // halves or doubles an image
)

// newGenerator maps noise of [n, noiseSize, 1, 1] to images of [n, 1, side, side], from -1 to 1.
func newGenerator(width int) *nn.Sequential {
	return initialised(nn.NewSequential(
		nn.NewConvTranspose2d(noiseSize, 2*width, side/4, noBias), nn.NewBatchNorm(2*width), nn.NewReLU(),
		nn.NewConvTranspose2d(2*width, width, 4, twice...), nn.NewBatchNorm(width), nn.NewReLU(),
		nn.NewConvTranspose2d(width, 1, 4, twice...), nn.NewTanh(),
	))
}

// newDiscriminator gives each image the logit of its being real.
func newDiscriminator(width int) *nn.Sequential {
	leaky := nn.NewLeakyReLU(nn.WithNegativeSlope(0.2))
	return initialised(nn.NewSequential(
		nn.NewConv2d(1, width, 4, twice...), leaky,
		nn.NewConv2d(width, 2*width, 4, twice...), nn.NewBatchNorm(2*width), leaky,
		nn.NewConv2d(2*width, 1, side/4, noBias), nn.NewFlatten(),
	))
}

// initialised draws the first weights as the DCGAN paper does.
func initialised(model *nn.Sequential) *nn.Sequential {
	for _, module := range nn.Modules(model) {
		switch layer := module.(type) {
		case *nn.Conv:
			nn.InitNormal(layer.Weight, 0, 0.02)
		case *nn.BatchNorm:
			nn.InitNormal(layer.Weight, 1, 0.02)
		}
	}
	return model
}
