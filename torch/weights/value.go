package weights

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

// Tuple is Python's tuple, for [LoadValue] and [SaveValue]. Any other slice is a list.
type Tuple []any

// StateDict returns the dict of tensors that keys lead to in a result of [LoadValue].
func StateDict(value any, keys ...string) (map[string]*torch.Tensor, error) {
	for _, key := range keys {
		dict, _ := value.(map[string]any)
		inner, ok := dict[key]
		if !ok {
			return nil, fmt.Errorf("there is no %q in %s", key, describe(value))
		}
		value = inner
	}
	return flat[*torch.Tensor](value)
}

// flat converts a dict whose values are all of type T.
func flat[T any](value any) (map[string]T, error) {
	dict, ok := value.(map[string]any)
	tensors := make(map[string]T, len(dict))
	for name, item := range dict {
		if tensors[name], ok = item.(T); !ok {
			break
		}
	}
	if !ok {
		return nil, fmt.Errorf("found %s, where a state dict has only names and tensors", describe(value))
	}
	return tensors, nil
}

func describe(value any) string {
	switch v := value.(type) {
	case *tensorfile.View, *torch.Tensor:
		return "one tensor"
	case []any, Tuple:
		return "a list"
	case map[string]any, map[any]any:
		var keys []string
		for key := range children(v) {
			if len(keys) == 8 {
				keys = append(keys, "...")
				break
			}
			keys = append(keys, fmt.Sprintf("%.60q", fmt.Sprint(key)))
		}
		return "a dict with the keys [" + strings.Join(keys, " ") + "]"
	}
	return fmt.Sprintf("a value of type %T", value)
}

// children yields what a dict, list or tuple holds, in order.
func children(value any) iter.Seq2[any, any] {
	return func(yield func(key, item any) bool) {
		switch v := value.(type) {
		case Tuple:
			children([]any(v))(yield)
		case []any:
			for i, item := range v {
				if !yield(i, item) {
					return
				}
			}
		case map[string]any:
			for _, key := range slices.Sorted(maps.Keys(v)) {
				if !yield(key, v[key]) {
					return
				}
			}
		case map[any]any:
			for _, key := range slices.SortedFunc(maps.Keys(v), compareKeys) {
				if !yield(key, v[key]) {
					return
				}
			}
		}
	}
}

func childPath(path string, key any) string {
	if path == "" {
		return fmt.Sprint(key)
	}
	return fmt.Sprintf("%s.%v", path, key)
}

// withTensors returns a copy of value with each loaded view's tensor in its place.
func withTensors(value any) any {
	switch v := value.(type) {
	case *tensorfile.View:
		return v.Tensor
	case Tuple:
		return Tuple(withTensors([]any(v)).([]any))
	case []any:
		list := make([]any, len(v))
		for i, item := range v {
			list[i] = withTensors(item)
		}
		return list
	case map[string]any:
		return dictWithTensors(v)
	case map[any]any:
		return dictWithTensors(v)
	}
	return value
}

func dictWithTensors[K comparable](dict map[K]any) map[K]any {
	loaded := make(map[K]any, len(dict))
	for key, item := range dict {
		loaded[key] = withTensors(item)
	}
	return loaded
}
