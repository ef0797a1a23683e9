package weights

import "github.com/gallop-ml/gallop/internal/tensorfile"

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
	root     any // a value as LoadValue returns it, but with a *tensorfile.View for each tensor
	metadata map[string]string
	blocks   []*tensorfile.Block // in the file's order
}
