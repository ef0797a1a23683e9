package weights

import (
	"context"
	"fmt"
	"io"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

// Load reads a state dict from a safetensors or torch.save file, from an index and its shards, or
// from a folder that has one of these under its usual name, such as model.safetensors.
func Load(ctx context.Context, location string) (map[string]*torch.Tensor, error) {
	s, err := open(ctx, location)
	if err != nil {
		return nil, err
	}
	defer s.close()
	return s.stateDict(ctx)
}

// Read is [Load] for the size bytes of one file in r. It reads the tensors in the file's order.
func Read(ctx context.Context, r io.ReaderAt, size int64) (map[string]*torch.Tensor, error) {
	c, err := parse(r, size)
	if err != nil {
		return nil, err
	}
	return (&fileSet{root: c.root, parts: []part{{contents: c, r: r}}}).stateDict(ctx)
}

// LoadValue is [Load] for a torch.save file that is more than a state dict. [StateDict] takes one
// out of the result. Python's values arrive as these:
//
//	None, bool, str, bytes    nil, bool, string, []byte
//	int, float, complex       int (*big.Int beyond 64 bits), float64, complex128
//	list, set                 []any
//	tuple, torch.Size         Tuple
//	dict                      map[string]any, or map[any]any if a key is not a string
//	tensor, NumPy array       *torch.Tensor
//	dtype, device             torch.DType, torch.Device
//	Namespace, defaultdict    as a dict
//	deque                     []any
//	range, slice              Tuple of start, stop and step
//	Path, Decimal, datetime   string
//	timedelta                 float64, in seconds
func LoadValue(ctx context.Context, location string) (any, error) {
	s, err := open(ctx, location)
	if err != nil {
		return nil, err
	}
	defer s.close()
	return s.load(ctx)
}

func (s *fileSet) stateDict(ctx context.Context) (map[string]*torch.Tensor, error) {
	if _, err := flat[*tensorfile.View](s.root); err != nil {
		return nil, withLocation(s.location, fmt.Errorf("%w: use LoadValue and StateDict", err))
	}
	value, err := s.load(ctx)
	if err != nil {
		return nil, err
	}
	return flat[*torch.Tensor](value)
}

// load frees what it has made if it fails.
func (s *fileSet) load(ctx context.Context) (value any, err error) {
	at := s.location
	err = attempt.Do(func() (err error) {
		value = torch.Tidy(func() any {
			for _, p := range s.parts {
				at = p.location
				for _, b := range p.blocks {
					if err = b.Load(ctx, p.r); err != nil {
						return nil
					}
				}
			}
			return withTensors(s.root)
		})
		return err
	})
	return value, withLocation(at, err)
}
