package vision

import (
	"cmp"
	"math"
	"math/rand/v2"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// box is a part of an image.
type box struct{ top, left, height, width int }

// of returns a view of the box, in the last two dimensions.
func (b box) of(img *torch.Tensor) *torch.Tensor {
	return img.Narrow(-2, b.top, b.height).Narrow(-1, b.left, b.width)
}

// round is Python's, so that crops fall on torchvision's pixels.
func round(x float64) int { return int(math.RoundToEven(x)) }

// CenterCrop takes the middle of an image. One that is too small gets a black border.
func CenterCrop(height, width int) Transform {
	checkSize("CenterCrop", height, width)
	return fixed("CenterCrop", func(img *torch.Tensor) *torch.Tensor {
		rows, columns := max(0, height-img.Size(1)), max(0, width-img.Size(2))
		if rows+columns > 0 {
			img = img.Pad([]int{columns / 2, (columns + 1) / 2, rows / 2, (rows + 1) / 2})
		}
		return box{round(float64(img.Size(1)-height) / 2), round(float64(img.Size(2)-width) / 2), height, width}.of(img)
	})
}

// RandomCrop adds a black border of padding pixels to each side, and takes a part from anywhere in the result.
func RandomCrop(height, width, padding int) Transform {
	checkSize("RandomCrop", height, width)
	checkRange("RandomCrop's padding", float64(padding), 0, float64(max(height, width)))
	return drawn("RandomCrop", func(img *torch.Tensor, random *rand.Rand) *torch.Tensor {
		if padding > 0 {
			img = img.Pad([]int{padding, padding, padding, padding})
		}
		if img.Size(1) < height || img.Size(2) < width {
			native.Fail("RandomCrop cannot take %d rows and %d columns from %d and %d: resize the image first", height, width, img.Size(1), img.Size(2))
		}
		return box{random.IntN(img.Size(1) - height + 1), random.IntN(img.Size(2) - width + 1), height, width}.of(img)
	})
}

// CropConfig is the settings of [RandomResizedCrop]. Its defaults are torchvision's.
type CropConfig struct {
	// Scale is the least and the most of the image's area to take: by default 0.08 and 1.
	Scale [2]float64
	// Ratio is the least and the most of the part's width over its height: by default 3/4 and 4/3.
	Ratio [2]float64
	// Interpolation is Bilinear by default.
	Interpolation Interpolation
}

// RandomResizedCrop takes a part of random size, proportions and place, and resizes it.
func RandomResizedCrop(height, width int, config CropConfig) Transform {
	checkSize("RandomResizedCrop", height, width)
	config.Scale = cmp.Or(config.Scale, [2]float64{0.08, 1})
	config.Ratio = cmp.Or(config.Ratio, [2]float64{3.0 / 4, 4.0 / 3})
	checkRange("RandomResizedCrop's least Scale", config.Scale[0], 0, 1)
	checkRange("RandomResizedCrop's greatest Scale", config.Scale[1], config.Scale[0], 1e6)
	checkRange("RandomResizedCrop's least Ratio", config.Ratio[0], 1e-6, 1e6)
	checkRange("RandomResizedCrop's greatest Ratio", config.Ratio[1], config.Ratio[0], 1e6)
	operator := config.Interpolation.operator()
	return drawn("RandomResizedCrop", func(img *torch.Tensor, random *rand.Rand) *torch.Tensor {
		return resize(config.draw(img.Size(1), img.Size(2), random).of(img), height, width, operator)
	})
}

// draw tries ten parts. If none fits, it takes the largest middle part that has an allowed ratio.
func (c CropConfig) draw(height, width int, random *rand.Rand) box {
	for range 10 {
		area := float64(height*width) * uniform(random, c.Scale[0], c.Scale[1])
		ratio := math.Exp(uniform(random, math.Log(c.Ratio[0]), math.Log(c.Ratio[1])))
		h, w := round(math.Sqrt(area/ratio)), round(math.Sqrt(area*ratio))
		if 0 < h && h <= height && 0 < w && w <= width {
			return box{random.IntN(height - h + 1), random.IntN(width - w + 1), h, w}
		}
	}
	h := max(1, min(height, round(float64(width)/c.Ratio[0])))
	w := max(1, min(width, round(float64(height)*c.Ratio[1])))
	return box{(height - h) / 2, (width - w) / 2, h, w}
}
