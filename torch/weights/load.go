package weights

import (
	"context"
	"io"

	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
)

// Load reads a state dict.
func Load(ctx context.Context, location string) (map[string]*torch.Tensor, error) {
	dir, name := storage.Split(location)
	folder, err := storage.Open(ctx, dir)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	file, err := folder.Open(ctx, name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	tensors, err := Read(ctx, file, file.Size())
	return tensors, storage.PathError("load", folder.Location(name), err)
}

// Read is [Load] for the size bytes of one file in r. It reads the tensors in the file's order.
func Read(ctx context.Context, r io.ReaderAt, size int64) (map[string]*torch.Tensor, error) {
	c, err := parse(r, size)
	if err != nil {
		return nil, err
	}
	return tidy(func() (map[string]*torch.Tensor, error) {
		if err := c.load(ctx, r); err != nil {
			return nil, err
		}
		tensors := map[string]*torch.Tensor{}
		for name, v := range c.root.(map[string]any) {
			tensors[name] = v.(*view).tensor
		}
		return tensors, nil
	})
}
