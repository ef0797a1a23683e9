package data

import (
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/gallop-ml/gallop/torch"
)

// PadConfig is the settings of [Pad].
type PadConfig struct {
	// Values names the fields or keys to pad, and gives the value for each, such as -100 for labels.
	// Case and underscores do not count. nil means that every field with a dimension is padded with 0.
	Values map[string]float64
	// Multiple, if above 0, is what the padded length is rounded up to.
	Multiple int
	// Left puts the padding before each sequence.
	Left bool
	// LastDim pads each sample's last dimension and not its first, as sound of shape [channels, time] needs.
	LastDim bool
}

// Pad returns a collator that is [Stack], but first pads the first or the last dimension of each sequence to
// the longest in the batch. A mask of ones in each sample, padded with 0, becomes the attention mask.
func Pad[B, T any](config PadConfig) func([]T) (B, error) {
	names, values := slices.Sorted(maps.Keys(config.Values)), map[string]float64{}
	for name, value := range config.Values {
		values[plainName(name)] = value
	}
	return func(samples []T) (B, error) {
		return tidy(func() (batch B, err error) {
			if config.Multiple < 0 {
				return batch, fmt.Errorf("cannot pad to a multiple of %d", config.Multiple)
			}
			seen := map[string]bool{}
			batch, err = collate[B](samples, func(name string, rows []reflect.Value) (*torch.Tensor, error) {
				value, named := values[plainName(name)]
				if !named && len(names) > 0 {
					return stackRows(name, rows)
				}
				seen[plainName(name)] = true
				return config.pad(name, rows, value)
			})
			for _, name := range names {
				if err == nil && !seen[plainName(name)] && !hasField(batch, name) {
					err = fmt.Errorf("cannot pad %q: the batch has no tensor of that name", name)
				}
			}
			return batch, err
		})
	}
}

// hasField reports whether a batch has a tensor field of this name, even one that is nil.
func hasField(batch any, name string) bool {
	t := reflect.TypeOf(batch)
	if t != nil && t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t == nil || t.Kind() != reflect.Struct {
		return false
	}
	f, ok := t.FieldByNameFunc(func(field string) bool { return plainName(field) == plainName(name) })
	return ok && f.Type == tensorType
}

func (c PadConfig) pad(name string, rows []reflect.Value, value float64) (*torch.Tensor, error) {
	sequences, err := sequencesOf(name, rows)
	if err != nil {
		return nil, err
	}
	if sequences == nil {
		return stackRows(name, rows)
	}
	shapes, longest := make([][]int, len(sequences)), 0
	for i, t := range sequences {
		if shapes[i] = t.Shape(); len(shapes[i]) == 0 {
			return nil, badRow(i, "%s is a scalar, but in row 0 it is a sequence", describe(name))
		}
		if c.length(shapes[i]) > c.length(shapes[longest]) {
			longest = i
		}
	}
	width := roundUp(c.length(shapes[longest]), max(1, c.Multiple))
	dtype, shape := sequences[0].DType(), c.withLength(shapes[longest], width)
	if !holds(dtype, value) {
		return nil, fmt.Errorf("cannot pad %s with %v: it is %s", describe(name), value, dtype)
	}
	padded := torch.Full(append([]int{len(rows)}, shape...), value, dtype, sequences[0].Device())
	for i, t := range sequences {
		length, start := c.length(shapes[i]), 0
		if length == 0 {
			continue
		}
		if !slices.Equal(c.withLength(shapes[i], width), shape) {
			limit := "only the first dimension is padded, unless LastDim is set"
			if c.LastDim {
				limit = "only the last dimension is padded"
			}
			return nil, badRow(i, "%s has shape %v, but in row %d it has %v: %s", describe(name), shapes[i], longest, shapes[longest], limit)
		}
		if c.Left {
			start = width - length
		}
		padded.Select(0, i).Narrow(c.dim(shape), start, length).CopyInPlace(t)
	}
	return padded, nil
}

// dim returns the dimension of a sample that is padded.
func (c PadConfig) dim(shape []int) int {
	if c.LastDim {
		return len(shape) - 1
	}
	return 0
}

func (c PadConfig) length(shape []int) int { return shape[c.dim(shape)] }

func (c PadConfig) withLength(shape []int, length int) []int {
	shape = slices.Clone(shape)
	shape[c.dim(shape)] = length
	return shape
}

// holds reports whether a dtype has this value, if only to a float's precision.
func holds(dtype torch.DType, value float64) (ok bool) {
	return torch.Try(func() {
		t := torch.Full([]int{1}, value, dtype)
		ok = dtype.IsFloatingPoint() || dtype.IsComplex() || t.Item() == value
	}) == nil && ok
}

// sequencesOf returns each row as a tensor, or nil if the rows are scalars.
func sequencesOf(name string, rows []reflect.Value) ([]*torch.Tensor, error) {
	if rows[0].Type() == tensorType {
		tensors := tensorsIn(rows)
		if err := checkDTypes(name, tensors); err != nil || tensors[0].Dim() == 0 {
			return nil, err
		}
		return tensors, nil
	}
	if !isList(rows[0].Type()) {
		return nil, nil
	}
	tensors := make([]*torch.Tensor, len(rows))
	for i := range rows {
		one, err := stackNumbers(name, rows[i:i+1])
		if err != nil {
			return nil, badRow(i, "%s is ragged: its inner slices differ in length", describe(name))
		}
		tensors[i] = one.Select(0, 0)
	}
	return tensors, nil
}

func roundUp(n, multiple int) int { return ceilDiv(n, multiple) * multiple }
