package weights

import (
	"context"
	"errors"
	"io"
	"maps"

	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
)

// Option adjusts [Save] or [Write].
type Option func(*config)

type config struct {
	metadata map[string]string
}

func newConfig(options []Option) (c config) {
	c.metadata = map[string]string{}
	for _, option := range options {
		if option != nil {
			option(&c)
		}
	}
	return c
}

// Metadata adds pairs to the header of a safetensors file, or of each shard. "format" is "pt" unless
// it is given here.
func Metadata(pairs map[string]string) Option {
	return func(c *config) { maps.Copy(c.metadata, pairs) }
}

// Save writes a state dict.
func Save(ctx context.Context, location string, tensors map[string]*torch.Tensor, options ...Option) error {
	return saveAt(ctx, location, func(folder storage.Folder, name string) error {
		return folder.Write(ctx, name, func(w io.Writer) error { return Write(ctx, w, tensors, options...) })
	})
}

// Write writes a state dict to w as one safetensors file.
func Write(ctx context.Context, w io.Writer, tensors map[string]*torch.Tensor, options ...Option) error {
	list, err := sourcesOf(tensors)
	if err != nil {
		return err
	}
	write, err := safetensorsWriter(ctx, list, newConfig(options).metadata)
	if err != nil {
		return err
	}
	return write(w)
}

func saveAt(ctx context.Context, location string, save func(folder storage.Folder, name string) error) error {
	dir, name := storage.Split(location)
	folder, err := storage.Open(ctx, dir)
	if err != nil {
		return err
	}
	defer folder.Close()
	if name == "" {
		return storage.PathError("save", folder.Location(""), errors.New("that is a folder: add a name such as model.safetensors"))
	}
	return storage.PathError("save", folder.Location(name), save(folder, name))
}
