package vision

import "image"

// Package image gives each pixel the nearest chroma sample, and takes the full range of a byte for every format.
// libjpeg and libwebp, and so Pillow, interpolate chroma, and WebP's black is 16 and its white 235. Without both,
// coloured edges would be far off, and every lossy WebP would look faded.

// matrix turns BT.601's luma and chroma into RGB. Its factors are in units of 2⁻¹⁶.
type matrix struct{ black, luma, redCr, greenCb, greenCr, blueCb int32 }

var (
	fullRange   = matrix{0, 65536, 91881, 22554, 46802, 116130}
	studioRange = matrix{16, 76309, 104597, 25675, 53279, 132201}
)

func fromYCbCr(rgb []byte, m *image.YCbCr, webp bool) {
	width, height := m.Rect.Dx(), m.Rect.Dy()
	colors := fullRange
	if webp {
		colors = studioRange
	}
	c := newChroma(m, webp)
	cb, cr := make([]byte, width+1), make([]byte, width+1)
	for y := range height {
		c.row(cb, m.Cb, y)
		c.row(cr, m.Cr, y)
		colors.row(rgb[3*y*width:], m.Y[y*m.YStride:][:width], cb, cr)
	}
}

func (m matrix) row(rgb, luma, blue, red []byte) {
	blue, red = blue[:len(luma)], red[:len(luma)]
	for x, value := range luma {
		y := (int32(value)-m.black)*m.luma + 1<<15
		cb, cr := int32(blue[x])-128, int32(red[x])-128
		pixel := (*[3]byte)(rgb[3*x:])
		pixel[0] = clip((y + m.redCr*cr) >> 16)
		pixel[1] = clip((y - m.greenCb*cb - m.greenCr*cr) >> 16)
		pixel[2] = clip((y + m.blueCb*cb) >> 16)
	}
}

func clip(value int32) byte { return byte(max(0, min(255, value))) }

// chroma describes a plane that has one sample for several pixels.
type chroma struct {
	across, down          int // pixels for each sample
	width, height, stride int // of the plane
	smooth                bool
	rounding              [2]int // what is added to an even and an odd pixel, in sixteenths
}

func newChroma(m *image.YCbCr, webp bool) chroma {
	block := map[image.YCbCrSubsampleRatio]image.Point{
		image.YCbCrSubsampleRatio444: {1, 1}, image.YCbCrSubsampleRatio422: {2, 1}, image.YCbCrSubsampleRatio411: {4, 1},
		image.YCbCrSubsampleRatio440: {1, 2}, image.YCbCrSubsampleRatio420: {2, 2}, image.YCbCrSubsampleRatio410: {4, 2},
	}[m.SubsampleRatio]
	c := chroma{across: block.X, down: block.Y, stride: m.CStride}
	c.width = (m.Rect.Dx() + c.across - 1) / c.across
	c.height = (m.Rect.Dy() + c.down - 1) / c.down
	c.smooth = webp || c.across == 1 || c.across == 2 && c.width > 2 // libjpeg repeats the samples of the rest
	switch {
	case webp:
		c.rounding = [2]int{8, 8}
	case c.across == 2 && c.down == 2:
		c.rounding = [2]int{8, 7}
	default:
		c.rounding = [2]int{4, 8}
	}
	return c
}

// row writes a sample for each pixel of row y, and perhaps one more. In each direction that is halved, the nearer
// sample weighs three quarters and the farther a quarter.
func (c chroma) row(out, plane []byte, y int) {
	near := plane[y/c.down*c.stride:][:c.width]
	far := near
	if c.down == 2 {
		other := max(0, min(c.height-1, y/2+2*(y%2)-1))
		far = plane[other*c.stride:][:c.width]
	}
	column := func(x int) int { return 3*int(near[x]) + int(far[x]) }
	switch {
	case !c.smooth:
		for x := range len(out) - 1 {
			out[x] = near[x/c.across]
		}
	case c.across == 1:
		for x := range near {
			out[x] = byte((4*column(x) + c.rounding[y%2]) >> 4)
		}
	default:
		left, here := column(0), column(0)
		for x := range near {
			right := column(min(x+1, c.width-1))
			out[2*x] = byte((3*here + left + c.rounding[0]) >> 4)
			out[2*x+1] = byte((3*here + right + c.rounding[1]) >> 4)
			left, here = here, right
		}
	}
}
