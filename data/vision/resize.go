package vision

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Interpolation is the filter of a resize. Each is antialiased, as in Pillow.
type Interpolation int

// The filters. Use the one that the model was trained with.
const (
	Bilinear Interpolation = iota
	Bicubic
)

func (i Interpolation) operator() string {
	if i != Bilinear && i != Bicubic {
		native.Fail("there is no Interpolation %d: use Bilinear or Bicubic", i)
	}
	return [...]string{Bilinear: "aten::_upsample_bilinear2d_aa", Bicubic: "aten::_upsample_bicubic2d_aa"}[i]
}

// Resize gives an image this size, whatever its proportions.
func Resize(height, width int, filter Interpolation) Transform {
	checkSize("Resize", height, width)
	operator := filter.operator()
	return fixed("Resize", func(img *torch.Tensor) *torch.Tensor { return resize(img, height, width, operator) })
}

// ResizeShorter gives an image's shorter side this size, and keeps its proportions. It is torchvision's Resize
// with one number.
func ResizeShorter(size int, filter Interpolation) Transform {
	checkSize("ResizeShorter", size, size)
	operator := filter.operator()
	return fixed("ResizeShorter", func(img *torch.Tensor) *torch.Tensor {
		shorter := min(img.Size(1), img.Size(2))
		height, width := size*img.Size(1)/shorter, size*img.Size(2)/shorter
		checkSize("ResizeShorter", height, width) // a thin strip grows without bound
		return resize(img, height, width, operator)
	})
}

func resize(img *torch.Tensor, height, width int, operator string) *torch.Tensor {
	if img.Size(1) == height && img.Size(2) == width {
		return img.Detach()
	}
	// libtorch's kernel for bytes is fastest when the strides, the batch's included, put the channels last.
	batch := img.Permute(1, 2, 0).Contiguous().Unsqueeze(0).Permute(0, 3, 1, 2)
	return torch.Call(operator, batch, []int{height, width}, false)[0].(*torch.Tensor).Select(0, 0)
}

func checkSize(name string, height, width int) {
	if height < 1 || width < 1 || height > defaultMaxPixels/width {
		native.Fail("%s cannot make an image %d high and %d wide: it must have from 1 to %d pixels", name, height, width, defaultMaxPixels)
	}
}
