package vision

import (
	"math/rand/v2"

	"github.com/gallop-ml/gallop/torch"
)

// JitterConfig says how far [ColorJitter] may go. A zero leaves that property alone.
type JitterConfig struct {
	// Each of these, x, scales its property by a factor from max(0, 1-x) to 1+x.
	Brightness, Contrast, Saturation float64
	// Hue turns colours by up to this fraction of the circle, either way. It is at most 0.5.
	Hue float64
}

// ColorJitter changes an image's brightness, contrast, saturation and hue by random amounts, in a random order.
func ColorJitter(config JitterConfig) Transform {
	checkRange("ColorJitter's Brightness", config.Brightness, 0, 255)
	checkRange("ColorJitter's Contrast", config.Contrast, 0, 255)
	checkRange("ColorJitter's Saturation", config.Saturation, 0, 255)
	checkRange("ColorJitter's Hue", config.Hue, 0, 0.5)
	return drawn("ColorJitter", func(img *torch.Tensor, random *rand.Rand) *torch.Tensor {
		pixels := torch.Empty([]int{img.Size(1), img.Size(2), 3}, torch.Uint8).CopyInPlace(img.Permute(1, 2, 0))
		withBytes(pixels, func(rgb []byte) {
			for _, change := range config.draw(random) {
				adjustments[change.property](rgb, float32(change.amount))
			}
		})
		return pixels.Permute(2, 0, 1)
	})
}

const (
	brightness = iota
	contrast
	saturation
	hue
)

// adjustments change interleaved pixels in place, in one pass where tensor operators would take up to thirty.
var adjustments = [...]func(rgb []byte, amount float32){
	brightness: scaleBrightness, contrast: scaleContrast, saturation: scaleSaturation, hue: turnHue,
}

type change struct {
	property int
	amount   float64
}

func (c JitterConfig) draw(random *rand.Rand) (changes []change) {
	reaches := [...]float64{brightness: c.Brightness, contrast: c.Contrast, saturation: c.Saturation, hue: c.Hue}
	for _, property := range random.Perm(len(reaches)) {
		reach := reaches[property]
		switch {
		case reach == 0:
		case property == hue:
			changes = append(changes, change{property, uniform(random, -reach, reach)})
		default:
			changes = append(changes, change{property, uniform(random, max(0, 1-reach), 1+reach)})
		}
	}
	return changes
}

// blend scales a level's distance from another. It rounds down, as torchvision does.
func blend(level byte, from, factor float32) byte {
	return clip(int32(float32(level)*factor + from*(1-factor)))
}

func blendAll(rgb []byte, from, factor float32) {
	var table [256]byte
	for level := range table {
		table[level] = blend(byte(level), from, factor)
	}
	for i, level := range rgb {
		rgb[i] = table[level]
	}
}

func grey(pixel *[3]byte) int {
	return (2989*int(pixel[0]) + 5870*int(pixel[1]) + 1140*int(pixel[2])) / 10000
}

func scaleBrightness(rgb []byte, factor float32) { blendAll(rgb, 0, factor) }

func scaleContrast(rgb []byte, factor float32) {
	sum := 0
	for i := 0; i < len(rgb); i += 3 {
		sum += grey((*[3]byte)(rgb[i:]))
	}
	blendAll(rgb, float32(float64(sum)/float64(len(rgb)/3)), factor)
}

func scaleSaturation(rgb []byte, factor float32) {
	for i := 0; i < len(rgb); i += 3 {
		pixel := (*[3]byte)(rgb[i:])
		from := float32(grey(pixel))
		for c, level := range pixel {
			pixel[c] = blend(level, from, factor)
		}
	}
}

// turnHue keeps each pixel's highest and lowest level, which are its value and saturation.
func turnHue(rgb []byte, turn float32) {
	const toByte = 255.999 / 255 // torchvision's way from a fraction to a level
	for i := 0; i < len(rgb); i += 3 {
		pixel := (*[3]byte)(rgb[i:])
		r, g, b := int(pixel[0]), int(pixel[1]), int(pixel[2])
		high := max(r, g, b)
		spread := high - min(r, g, b)
		// The hue is measured along a circle of six spreads, on which red is at 0, green at 2 and blue at 4.
		place := 4*spread + r - g
		switch high {
		case r:
			place = g - b
		case g:
			place = 2*spread + b - r
		}
		const unit = 1 << 12 // integers take their minima without a branch
		sixth := spread * unit
		turned := wrap(place*unit+int(6*turn*float32(sixth)), 6*sixth)
		for c := range pixel {
			k := wrap(turned+(5-2*c)*sixth, 6*sixth)
			pixel[c] = byte(float32(high*unit-max(0, min(k, 4*sixth-k, sixth))) * (toByte / unit))
		}
	}
}

// wrap is the remainder, without a division, of a place that is less than one turn outside the circle.
func wrap(place, circle int) int {
	if place < 0 {
		place += circle
	}
	if place >= circle {
		place -= circle
	}
	return place
}
