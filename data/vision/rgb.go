package vision

import (
	"image"
	"image/color"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// withBytes shows f the memory of a contiguous CPU tensor.
func withBytes(t *torch.Tensor, f func([]byte)) { native.WithBytes((*native.Tensor)(t), f) }

// toRGB writes an image's pixels, row by row. image/draw would not do: it multiplies colours by their alpha, and
// misreads the colours of JPEG and WebP as ycbcr.go explains.
func toRGB(rgb []byte, decoded image.Image, format string) {
	width := decoded.Bounds().Dx()
	switch m := decoded.(type) {
	case *image.YCbCr:
		fromYCbCr(rgb, m, format == "webp")
	case *image.NYCbCrA:
		fromYCbCr(rgb, &m.YCbCr, format == "webp")
	case *image.Gray:
		interleaved{m.Pix, m.Stride, 1, 0}.toRGB(rgb, width)
	case *image.Gray16:
		interleaved{m.Pix, m.Stride, 2, 0}.toRGB(rgb, width)
	case *image.RGBA: // the decoders use the premultiplied types only for opaque images
		interleaved{m.Pix, m.Stride, 4, 1}.toRGB(rgb, width)
	case *image.NRGBA:
		interleaved{m.Pix, m.Stride, 4, 1}.toRGB(rgb, width)
	case *image.RGBA64:
		interleaved{m.Pix, m.Stride, 8, 2}.toRGB(rgb, width)
	case *image.NRGBA64:
		interleaved{m.Pix, m.Stride, 8, 2}.toRGB(rgb, width)
	case *image.Paletted:
		fromPalette(rgb, m)
	default:
		fromColors(rgb, decoded)
	}
}

// interleaved is pixels whose channels lie together. Its distances are in bytes: between rows, between pixels, and
// between channels, which is 0 for grey. A 16-bit channel has its high byte first.
type interleaved struct {
	pix                 []byte
	row, pixel, channel int
}

func (m interleaved) toRGB(rgb []byte, width int) {
	for y := range len(rgb) / (3 * width) {
		from, to := m.pix[y*m.row:], rgb[3*y*width:]
		for x := range width {
			at := x * m.pixel
			to[3*x], to[3*x+1], to[3*x+2] = from[at], from[at+m.channel], from[at+2*m.channel]
		}
	}
}

func fromPalette(rgb []byte, m *image.Paletted) {
	var palette [256][3]byte
	for i, c := range m.Palette[:min(len(m.Palette), len(palette))] {
		palette[i] = withoutAlpha(c)
	}
	width := m.Rect.Dx()
	for y := range m.Rect.Dy() {
		for x, index := range m.Pix[y*m.Stride:][:width] {
			*(*[3]byte)(rgb[3*(y*width+x):]) = palette[index]
		}
	}
}

// fromColors takes CMYK, and whatever another registered format gives.
func fromColors(rgb []byte, m image.Image) {
	bounds := m.Bounds()
	for y := bounds.Min.Y; y < bounds.Max.Y; y++ {
		for x := bounds.Min.X; x < bounds.Max.X; x++ {
			*(*[3]byte)(rgb) = withoutAlpha(m.At(x, y))
			rgb = rgb[3:]
		}
	}
}

func withoutAlpha(c color.Color) [3]byte {
	plain := color.NRGBAModel.Convert(c).(color.NRGBA)
	return [3]byte{plain.R, plain.G, plain.B}
}
