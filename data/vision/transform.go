package vision

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Transform makes an image from another, which it leaves as it is. It takes every random choice from random, which
// may be nil if it makes none. Workers call it at the same time.
//
// This package's transforms free their temporaries and return a new handle, which may be a view of the input.
// They and their constructors panic with a [*torch.Error] on bad arguments.
type Transform func(img *torch.Tensor, random *rand.Rand) *torch.Tensor

// Compose applies transforms in order.
func Compose(transforms ...Transform) Transform {
	transforms = slices.Clone(transforms)
	return func(img *torch.Tensor, random *rand.Rand) *torch.Tensor {
		return torch.Tidy(func() *torch.Tensor {
			result := img.Detach()
			for _, transform := range transforms {
				result = transform(result, random)
			}
			return result
		})
	}
}

// fixed makes a transform that needs no random source. It checks the image, and frees f's temporaries.
func fixed(name string, f func(img *torch.Tensor) *torch.Tensor) Transform {
	return func(img *torch.Tensor, _ *rand.Rand) *torch.Tensor {
		shape := img.Shape()
		if len(shape) != 3 || shape[0] != 3 || img.Numel() == 0 || img.DType() != torch.Uint8 || img.Device() != torch.CPU {
			native.Fail("%s takes a uint8 image of shape [3 height width] on the CPU, not %v%v on %v: "+
				"transform each sample as it is loaded, and normalise last", name, img.DType(), shape, img.Device())
		}
		return torch.Tidy(func() *torch.Tensor { return f(img) })
	}
}

// drawn is [fixed] for a transform that makes random choices.
func drawn(name string, f Transform) Transform {
	return func(img *torch.Tensor, random *rand.Rand) *torch.Tensor {
		if random == nil {
			native.Fail("%s got no random source: pass the one that the dataset's Get receives", name)
		}
		return fixed(name, func(img *torch.Tensor) *torch.Tensor { return f(img, random) })(img, nil)
	}
}

func uniform(random *rand.Rand, low, high float64) float64 { return low + (high-low)*random.Float64() }

// RandomHorizontalFlip swaps left and right with probability p.
func RandomHorizontalFlip(p float64) Transform { return flip("RandomHorizontalFlip", p, 2) }

// RandomVerticalFlip swaps top and bottom with probability p.
func RandomVerticalFlip(p float64) Transform { return flip("RandomVerticalFlip", p, 1) }

func flip(name string, p float64, dim int) Transform {
	checkRange(name+"'s probability", p, 0, 1)
	return drawn(name, func(img *torch.Tensor, random *rand.Rand) *torch.Tensor {
		if random.Float64() < p {
			return img.Flip(dim)
		}
		return img.Detach()
	})
}

// Normalize makes a contiguous float32 image of (level/255 - mean) / std, with a mean and a std for each channel.
// It is torchvision's ToTensor and Normalize together. Models trained on ImageNet mostly want means of 0.485, 0.456
// and 0.406, and stds of 0.229, 0.224 and 0.225.
func Normalize(mean, std [3]float64) Transform {
	for c := range 3 {
		checkRange("Normalize's mean, as a fraction of 255,", mean[c], 0, 1)
		checkRange("Normalize's std", std[c], 1e-9, math.MaxFloat32)
	}
	column := func(v [3]float64) *torch.Tensor {
		return torch.FromSlice([]float32{float32(v[0]), float32(v[1]), float32(v[2])}, 3, 1, 1)
	}
	return fixed("Normalize", func(img *torch.Tensor) *torch.Tensor {
		levels := torch.Empty(img.Shape(), torch.Float32).CopyInPlace(img)
		return levels.DivScalarInPlace(255).SubInPlace(column(mean)).DivInPlace(column(std))
	})
}

func checkRange(what string, value, low, high float64) {
	if math.IsNaN(value) || value < low || value > high {
		native.Fail("%s is %v, but must be from %v to %v", what, value, low, high)
	}
}
