package vision

import "math/rand/v2"

// These show the tests what was drawn, so that torchvision can be given the same.

func (c CropConfig) Draw(height, width int, random *rand.Rand) []int {
	b := c.draw(height, width, random)
	return []int{b.top, b.left, b.height, b.width}
}

func (c JitterConfig) Draw(random *rand.Rand) (changes [][]any) {
	for _, change := range c.draw(random) {
		changes = append(changes, []any{[]string{"brightness", "contrast", "saturation", "hue"}[change.property], change.amount})
	}
	return changes
}

func (c MixConfig) Draw(height, width int, seed uint64) (share float64, corners []int) {
	m := c.draw(height, width, seed)
	if b := m.pasted; b != nil {
		corners = []int{b.left, b.top, b.left + b.width, b.top + b.height}
	}
	return m.share, corners
}
