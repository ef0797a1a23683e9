package weights

import (
	"cmp"
	"context"
	"encoding/binary"
	"io"
	"slices"

	"github.com/gallop-ml/gallop/torch"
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

func parse(r io.ReaderAt, size int64) (*contents, error) {
	head := make([]byte, 8)
	if err := readAt(r, head, 0); err != nil {
		return nil, err
	}
	return parseSafetensors(r, size, binary.LittleEndian.Uint64(head))
}

// load makes the tensor of every view, in the current scope.
func (c *contents) load(ctx context.Context, r io.ReaderAt) (err error) {
	panicked := torch.Try(func() {
		for _, b := range c.blocks {
			if err = b.load(ctx, r); err != nil {
				return
			}
		}
	})
	return cmp.Or(panicked, err)
}

// tidy is torch.Tidy for a load: on failure it frees everything. Entering a scope needs the runtime,
// whose absence is an error too.
func tidy[T any](f func() (T, error)) (result T, err error) {
	panicked := torch.Try(func() {
		result = torch.Tidy(func() (value T) {
			if loaded, failure := f(); failure != nil {
				err = failure
			} else {
				value = loaded
			}
			return value
		})
	})
	return result, cmp.Or(panicked, err)
}
