package data

import (
	"reflect"
	"slices"
	"unsafe"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/tree"
	"github.com/gallop-ml/gallop/torch"
)

var dtypeOfKind = map[reflect.Kind]torch.DType{
	reflect.Bool: torch.Bool, reflect.Int: torch.Int64, reflect.Int8: torch.Int8, reflect.Int16: torch.Int16,
	reflect.Int32: torch.Int32, reflect.Int64: torch.Int64, reflect.Uint: torch.Uint64, reflect.Uint8: torch.Uint8,
	reflect.Uint16: torch.Uint16, reflect.Uint32: torch.Uint32, reflect.Uint64: torch.Uint64,
	reflect.Float32: torch.Float32, reflect.Float64: torch.Float64,
	reflect.Complex64: torch.Complex64, reflect.Complex128: torch.Complex128,
}

// numberIn returns the type of a number, or of the numbers in nested slices and arrays, or else nil.
func numberIn(t reflect.Type) reflect.Type {
	for depth := 0; isList(t) && depth < maxDepth; depth++ {
		t = t.Elem()
	}
	if _, ok := dtypeOfKind[t.Kind()]; !ok {
		return nil
	}
	return t
}

var stackPlain = native.NewFunc("collate.stack_plain")

// stackRows makes one tensor from tensors, or from Go numbers, of one shape.
func stackRows(name string, rows []reflect.Value) (stacked *torch.Tensor, err error) {
	if rows[0].Type() != tensorType {
		return stackNumbers(name, rows)
	}
	tensors := tensorsIn(rows)
	if plain, err := stackPlain.Try(tensors); err == nil && plain[0] != nil {
		return (*torch.Tensor)(plain.Tensor(0)), nil
	}
	if err = checkDTypes(name, tensors); err != nil {
		return nil, err
	}
	if err = torch.Try(func() { stacked = torch.Stack(tensors, 0) }); err != nil {
		for i, t := range tensors {
			if want := tensors[0].Shape(); !slices.Equal(t.Shape(), want) {
				return nil, ragged(i, name, t.Shape(), want)
			}
		}
	}
	return stacked, err
}

func tensorsIn(rows []reflect.Value) []*torch.Tensor {
	tensors := make([]*torch.Tensor, len(rows))
	for i, row := range rows {
		tensors[i] = (*torch.Tensor)(row.UnsafePointer())
	}
	return tensors
}

// checkDTypes refuses mixed dtypes, which libtorch would promote without a word.
func checkDTypes(name string, tensors []*torch.Tensor) error {
	var want torch.DType
	for i, t := range tensors {
		var dtype torch.DType
		if err := torch.Try(func() { dtype = t.DType() }); err != nil {
			return badRow(i, "%s: %v", describe(name), err)
		}
		if i == 0 {
			want = dtype
		} else if dtype != want {
			return badRow(i, "%s is %s, but in row 0 it is %s", describe(name), dtype, want)
		}
	}
	return nil
}

func ragged(row int, name string, shape, want []int) error {
	return badRow(row, "%s has shape %v, but in row 0 it has %v: ragged rows need data.Pad", describe(name), shape, want)
}

// stackNumbers copies each row straight into the tensor's memory.
func stackNumbers(name string, rows []reflect.Value) (t *torch.Tensor, err error) {
	shape := shapeOf(rows[0])
	t = torch.Empty(append([]int{len(rows)}, shape...), dtypeOfKind[numberIn(rows[0].Type()).Kind()])
	native.WithBytes((*native.Tensor)(t), func(memory []byte) {
		for i, row := range rows {
			var fits bool
			if memory, fits = copyNumbers(memory, row, shape); !fits {
				if slices.Equal(shapeOf(row), shape) { // by its first elements, so a later one differs
					err = badRow(i, "%s is ragged: its inner slices differ in length", describe(name))
				} else {
					err = ragged(i, name, shapeOf(row), shape)
				}
				return
			}
		}
	})
	return t, err
}

// shapeOf measures nested slices by their first elements.
func shapeOf(v reflect.Value) (shape []int) {
	for isList(v.Type()) {
		shape = append(shape, v.Len())
		if v.Len() > 0 {
			v = v.Index(0)
		} else {
			v = reflect.Zero(v.Type().Elem())
		}
	}
	return shape
}

// copyNumbers writes v, if it has this shape, and returns the memory that is left.
func copyNumbers(memory []byte, v reflect.Value, shape []int) (rest []byte, fits bool) {
	if len(shape) > 0 && v.Len() != shape[0] {
		return nil, false
	}
	if len(shape) > 1 {
		for i := range shape[0] {
			if memory, fits = copyNumbers(memory, v.Index(i), shape[1:]); !fits {
				return nil, false
			}
		}
		return memory, true
	}
	if v.Kind() == reflect.Slice {
		return memory[copy(memory, unsafe.Slice((*byte)(v.UnsafePointer()), v.Len()*int(v.Type().Elem().Size()))):], true
	}
	if !v.CanAddr() {
		v = tree.Variable(v)
	}
	return memory[copy(memory, unsafe.Slice((*byte)(v.Addr().UnsafePointer()), v.Type().Size())):], true
}
