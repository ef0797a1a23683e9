package weights

import (
	"cmp"
	"fmt"
	"math/big"
	"reflect"
	"slices"
	"strconv"

	"github.com/gallop-ml/gallop/internal/pickle"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

// pickler turns Go values into what torch.save would pickle.
type pickler struct {
	sources
	objects map[*source]*pickle.Object
	count   int
}

// pickleValue returns the pickle, and the tensor for each of its records.
func pickleValue(value any) ([]byte, []*source, error) {
	p := pickler{objects: map[*source]*pickle.Object{}}
	root, err := p.value(reflect.ValueOf(value), "", 0)
	if err != nil {
		return nil, nil, err
	}
	data, err := pickle.Encode(root)
	return data, p.list, err
}

func call(module, name string, args ...any) *pickle.Object {
	return &pickle.Object{Func: pickle.Global{Module: module, Name: name}, Args: args}
}

func (p *pickler) value(v reflect.Value, path string, depth int) (any, error) {
	if depth > tensorfile.MaxDepth {
		return nil, tensorfile.TooDeep()
	}
	if p.count++; p.count > tensorfile.MaxValues {
		return nil, tooManyValues()
	}
	if v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	if !v.IsValid() {
		return nil, nil
	}
	switch x := v.Interface().(type) {
	case *torch.Tensor:
		return p.tensor(x, path)
	case torch.DType:
		name := pickle.Global{Module: "torch", Name: x.String()}
		if !allowed(name) {
			return nil, fmt.Errorf("cannot save the dtype %v at %q", x, path)
		}
		return name, nil
	case torch.Device:
		if x.Index() < 0 {
			return call("torch", "device", x.Type()), nil
		}
		return call("torch", "device", x.Type(), x.Index()), nil
	case []byte:
		return x, nil
	case Tuple:
		items, err := p.items(v, path, depth)
		return pickle.Tuple(items), err
	case *big.Int:
		if x != nil {
			return x, nil
		}
	}
	switch kind := v.Kind(); {
	case kind == reflect.Bool:
		return v.Bool(), nil
	case kind == reflect.String:
		return v.String(), nil
	case v.CanInt():
		return int(v.Int()), nil
	case v.CanUint():
		return new(big.Int).SetUint64(v.Uint()), nil
	case v.CanFloat():
		return v.Float(), nil
	case v.CanComplex():
		return call("__builtin__", "complex", real(v.Complex()), imag(v.Complex())), nil
	case kind == reflect.Slice || kind == reflect.Array:
		items, err := p.items(v, path, depth)
		return &pickle.List{Items: items}, err
	case kind == reflect.Map:
		return p.dict(v, path, depth)
	}
	return nil, fmt.Errorf("cannot save the %v at %q: use tensors, numbers, strings, slices and maps", v.Type(), path)
}

func (p *pickler) items(v reflect.Value, path string, depth int) (items []any, err error) {
	items = make([]any, v.Len())
	for i := range items {
		if items[i], err = p.value(v.Index(i), childPath(path, i), depth+1); err != nil {
			return nil, err
		}
	}
	return items, nil
}

func (p *pickler) dict(v reflect.Value, path string, depth int) (any, error) {
	type pair struct {
		key   any
		value reflect.Value
	}
	var pairs []pair
	for key, value := range v.Seq2() {
		converted, err := p.value(key, path, depth+1)
		if err != nil {
			return nil, err
		}
		if n, ok := converted.(*big.Int); ok && n.IsInt64() {
			converted = int(n.Int64())
		}
		switch key.Interface().(type) {
		case torch.DType, torch.Device:
		default:
			if !isKey(converted) {
				return nil, fmt.Errorf("cannot save a key of type %T at %q: use strings or numbers", key.Interface(), path)
			}
		}
		pairs = append(pairs, pair{converted, value})
	}
	slices.SortFunc(pairs, func(a, b pair) int { return compareKeys(a.key, b.key) })
	dict := &pickle.Dict{}
	for _, pair := range pairs {
		value, err := p.value(pair.value, childPath(path, pair.key), depth+1)
		if err != nil {
			return nil, err
		}
		dict.Items = append(dict.Items, pair.key, value)
	}
	return dict, nil
}

func isKey(key any) bool {
	switch key.(type) {
	case nil, bool, int, float64, string:
		return true
	}
	return false
}

// compareKeys puts integers in their order, before any other keys.
func compareKeys(a, b any) int {
	x, aIsInt := a.(int)
	y, bIsInt := b.(int)
	switch {
	case aIsInt && bIsInt:
		return cmp.Compare(x, y)
	case aIsInt:
		return -1
	case bIsInt:
		return 1
	}
	return cmp.Compare(fmt.Sprintf("%T\x00%[1]v", a), fmt.Sprintf("%T\x00%[1]v", b))
}

// tensor gives tied tensors one object, so that Python too loads them as one.
func (p *pickler) tensor(t *torch.Tensor, path string) (any, error) {
	s, err := p.add(path, t)
	if err != nil {
		return nil, err
	}
	if known := p.objects[s]; known != nil {
		return known, nil
	}
	if quantized(s.dtype) || s.dtype.Size() == 0 {
		return nil, fmt.Errorf("tensor %q: cannot save dtype %v: convert it first", path, s.dtype)
	}
	shape, strides := make(pickle.Tuple, len(s.shape)), make(pickle.Tuple, len(s.shape))
	stride := 1
	for i, n := range slices.Backward(s.shape) {
		shape[i] = n
		strides[i] = stride
		stride *= max(n, 1)
	}
	class, count := untypedStorage, int(s.size)
	for name, dtype := range storageClasses {
		if dtype == s.dtype {
			class = pickle.Global{Module: "torch", Name: name}
			count /= dtype.Size()
		}
	}
	storage := pickle.Persistent{ID: pickle.Tuple{"storage", class, strconv.Itoa(len(p.objects)), "cpu", count}}
	object := call("torch._utils", "_rebuild_tensor_v2", storage, 0, shape, strides, false, call("collections", "OrderedDict"))
	if class == untypedStorage {
		object.Func.Name = "_rebuild_tensor_v3"
		object.Args = append(object.Args, pickle.Global{Module: "torch", Name: s.dtype.String()})
	}
	p.objects[s] = object
	return object, nil
}
