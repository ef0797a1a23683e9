package data

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gallop-ml/gallop/torch"
)

// PackConfig is the settings of [Pack].
type PackConfig struct {
	// Multiple is what the cropped width is rounded up to. It must be at least 1.
	Multiple int
	// NoCrop keeps the rows' full width. Multiple and the mask are then not needed.
	NoCrop bool
}

// Pack returns a collator for rows of one fixed width. It stacks them as [Stack] does, and crops
// the columns after the last one that any row attends to. It does not join sequences or
// produce a [Packed]: [PackSequences] and [PackBins] do.
//
// A mask is a field or key whose name ends in attention_mask, whatever its case and underscores.
// The sequence fields, which are cropped, are the tensors whose rows are as wide as a mask's.
func Pack[B, T any](config PackConfig) func([]T) (B, error) {
	return func(samples []T) (B, error) {
		return tidy(func() (batch B, err error) {
			if config.Multiple < 0 || config.Multiple == 0 && !config.NoCrop {
				return batch, fmt.Errorf("cannot crop to a multiple of %d: Multiple must be at least 1", config.Multiple)
			}
			if batch, err = Stack[B](samples); err != nil || config.NoCrop {
				return batch, err
			}
			used, err := usedColumns(batch)
			if err != nil {
				return batch, err
			}
			return mapTensors(batch, func(_ string, t *torch.Tensor) *torch.Tensor {
				if t.Dim() < 2 || used[t.Size(1)] == 0 {
					return t
				}
				width := t.Size(1)
				return t.Narrow(1, 0, min(width, roundUp(used[width], min(width, config.Multiple)))).Contiguous()
			}), nil
		})
	}
}

// usedColumns maps the width of each mask to the columns that must stay, which are at least one.
func usedColumns[B any](batch B) (used map[int]int, err error) {
	used = map[int]int{}
	mapTensors(batch, func(name string, t *torch.Tensor) *torch.Tensor {
		if !strings.HasSuffix(plainName(name), "attentionmask") {
			return t
		}
		if t.Dim() != 2 {
			err = fmt.Errorf("cannot crop by %s: it has shape %v, not one value for each row and column", describe(name), t.Shape())
			return t
		}
		width := t.Size(1)
		used[width] = max(used[width], min(1, width))
		for i, attended := range torch.ToSlice[bool](t) {
			if attended {
				used[width] = max(used[width], i%width+1)
			}
		}
		return t
	})
	if err == nil && len(used) == 0 {
		err = errors.New("cannot crop a batch that has no attention_mask tensor: add one, or set NoCrop")
	}
	return used, err
}
