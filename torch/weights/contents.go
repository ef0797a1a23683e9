package weights

import (
	"cmp"
	"slices"
)

// Format is a kind of weight file.
type Format string

// The formats.
const (
	Safetensors Format = "safetensors"
	TorchSave   Format = "torch.save"
)

// contents is what a file says about itself.
type contents struct {
	format   Format
	root     any // a value as LoadValue returns it, but with a *view for each tensor
	metadata map[string]string
	blocks   []*block // in the file's order
}

func sortBlocks(blocks []*block) {
	slices.SortStableFunc(blocks, func(a, b *block) int {
		return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.size, b.size))
	})
}
