package weights

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Option adjusts [Save] or [Write].
type Option func(*config)

type config struct {
	metadata  map[string]string
	shardSize *int64
	preferred []string
	fetch     func(name string) (*torch.Tensor, error)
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

// ShardSize sets the most bytes of tensors in a shard, which is 5 GB otherwise. A larger tensor gets
// a shard of its own. It applies only to a name that ends in ".safetensors.index.json".
func ShardSize(bytes int64) Option { return func(c *config) { c.shardSize = &bytes } }

// PreferNames chooses the name under which a safetensors file stores a tied tensor: the first of
// these that it has. Otherwise that is its first name in sorted order.
func PreferNames(names ...string) Option {
	return func(c *config) { c.preferred = append(c.preferred, names...) }
}

// Streamed saves tensors that need not all exist at once. Those that are passed to [Save] then give only
// names, shapes, dtypes and ties. fetch is called for each in turn, in a scope, and returns its elements.
// It is for safetensors.
//
// A stand-in that takes the memory of one element is torch.Zeros(nil, dtype).Expand(shape...). Make one for
// each tensor, and give the same one under each name of a tied tensor.
func Streamed(fetch func(name string) (*torch.Tensor, error)) Option {
	return func(c *config) { c.fetch = fetch }
}

var errNotSharded = errors.New("ShardSize needs Save and the name of an index, such as model" + indexSuffix)

// Save writes a state dict, from any devices, and makes the folders above it. The end of the name
// chooses the format:
//
//	.pt .pth .bin .ckpt .tar   torch.save
//	.safetensors.index.json    an index, with safetensors shards beside it
//	anything else              safetensors
//
// The tensors must not change until it returns.
func Save(ctx context.Context, location string, tensors map[string]*torch.Tensor, options ...Option) error {
	return saveAt(ctx, location, func(folder storage.Folder, name string) error {
		var write func(io.Writer) error
		var err error
		switch c := newConfig(options); {
		case hasSuffix(name, indexSuffix):
			return saveShards(ctx, folder, name, tensors, c)
		case hasSuffix(name, ".index.json"):
			err = errors.New("only safetensors can be saved in shards: end the name in " + indexSuffix)
		case !hasSuffix(name, ".pt", ".pth", ".bin", ".ckpt", ".tar"):
			write, err = fileWriter(ctx, tensors, c)
		case c.shardSize != nil:
			err = errNotSharded
		case c.fetch != nil:
			err = errors.New("only safetensors can be written a tensor at a time: end the name in .safetensors")
		case len(c.metadata) > 0:
			err = errors.New("a torch.save file has no metadata: save as safetensors, or nest the tensors with SaveValue")
		default:
			write, err = archiveWriter(ctx, tensors)
		}
		if err != nil {
			return err
		}
		return folder.Write(ctx, name, write)
	})
}

// SaveModel is [Save] for a model's parameters and persistent buffers. It stores a tied tensor under
// the name that the model declares first, which is where transformers looks for it.
func SaveModel(ctx context.Context, location string, model any, options ...Option) error {
	return attempt.Do(func() error {
		var declared []string
		for _, t := range slices.Concat(nn.Parameters(model), nn.Buffers(model)) {
			declared = append(declared, t.Name)
		}
		return Save(ctx, location, nn.StateDict(model), append(slices.Clip(options), PreferNames(declared...))...)
	})
}

// SaveValue writes a torch.save file, which Python's torch.load reads with weights_only=True. value
// may be nil, a bool, number, string, []byte, tensor, [torch.DType] or [torch.Device], or a slice,
// [Tuple] or map of any of these. A map's keys may be strings or numbers, and are sorted.
func SaveValue(ctx context.Context, location string, value any) error {
	return saveAt(ctx, location, func(folder storage.Folder, name string) error {
		if hasSuffix(name, ".safetensors", ".index.json") {
			return errors.New("SaveValue writes torch.save files: end the name in .pt, or use Save")
		}
		write, err := archiveWriter(ctx, value)
		if err != nil {
			return err
		}
		return folder.Write(ctx, name, write)
	})
}

// Write writes a state dict to w as one safetensors file.
func Write(ctx context.Context, w io.Writer, tensors map[string]*torch.Tensor, options ...Option) error {
	write, err := fileWriter(ctx, tensors, newConfig(options))
	if err != nil {
		return err
	}
	return write(w)
}

func fileWriter(ctx context.Context, tensors map[string]*torch.Tensor, c config) (func(io.Writer) error, error) {
	if c.shardSize != nil {
		return nil, errNotSharded
	}
	list, err := sourcesOf(tensors, c)
	if err != nil {
		return nil, err
	}
	return safetensorsWriter(ctx, list, c.metadata)
}

func hasSuffix(name string, suffixes ...string) bool {
	return slices.ContainsFunc(suffixes, func(suffix string) bool { return strings.HasSuffix(strings.ToLower(name), suffix) })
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
