package torch

import (
	"reflect"
	"unsafe"

	"golang.org/x/exp/constraints"

	"github.com/gallop-ml/gallop/internal/native"
)

// Element is a Go type that has a dtype. An int is an [Int64].
type Element interface {
	~bool | constraints.Signed | ~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64 | constraints.Float | constraints.Complex
}

var dtypeOfKind = [...]DType{
	reflect.Bool: Bool, reflect.Int: Int64, reflect.Int8: Int8, reflect.Int16: Int16, reflect.Int32: Int32,
	reflect.Int64: Int64, reflect.Uint: Uint64, reflect.Uint8: Uint8, reflect.Uint16: Uint16,
	reflect.Uint32: Uint32, reflect.Uint64: Uint64, reflect.Float32: Float32, reflect.Float64: Float64,
	reflect.Complex64: Complex64, reflect.Complex128: Complex128,
}

func dtypeOf[T Element]() DType { return dtypeOfKind[reflect.TypeFor[T]().Kind()] }

func bytesOf[T Element](data []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(data))), len(data)*int(unsafe.Sizeof(*new(T))))
}

var (
	fromGo = native.NewFunc("tensor.from_go")
	toGo   = native.NewFunc("tensor.to_go")
)

// FromSlice copies data, in row-major order, into a new CPU tensor of T's dtype. With no shape, the
// tensor has one dimension.
func FromSlice[T Element](data []T, shape ...int) *Tensor {
	if len(shape) == 0 {
		shape = []int{len(data)}
	}
	return fromSlice(data, shape)
}

// FromScalar returns a CPU tensor of T's dtype with no dimensions.
func FromScalar[T Element](value T) *Tensor { return fromSlice([]T{value}, nil) }

func fromSlice[T Element](data []T, shape []int) *Tensor {
	count := 1.0 // a float cannot overflow into a match
	for _, size := range shape {
		count *= float64(size)
	}
	if count != float64(len(data)) {
		native.Fail("FromSlice: %d values do not fill shape %v", len(data), append([]int(nil), shape...))
	}
	c := fromGo.Begin()
	c.Value(bytesOf(data))
	c.Ints(shape)
	c.Value(dtypeOf[T]())
	c.Run()
	defer c.End()
	return (*Tensor)(c.NextTensor())
}

// ToSlice copies t's elements into a new slice, in row-major order, from any device. It converts
// them to T as [Tensor.To] would.
func ToSlice[T Element](t *Tensor) []T {
	count := t.Numel()
	if count > maxSliceLength {
		native.Fail("ToSlice: a tensor of shape %v is too large for a slice", t.Shape())
	}
	data := make([]T, count)
	toGo.Call(bytesOf(data), t, dtypeOf[T]())
	return data
}

// maxSliceLength keeps a huge expanded or meta tensor from ending the process in make.
const maxSliceLength = 1 << 36

// Item returns the value of a tensor that has one element. On a GPU it waits for that value.
func (t *Tensor) Item() float64 {
	if t.Numel() != 1 {
		native.Fail("Item: the tensor has shape %v, not one element", t.Shape())
	}
	return ToSlice[float64](t)[0]
}
