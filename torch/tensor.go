package torch

import "github.com/gallop-ml/gallop/internal/native"

// Tensor is a handle to an n-dimensional array in libtorch. Use it only by pointer.
type Tensor native.Tensor

func (t *Tensor) native() *native.Tensor { return (*native.Tensor)(t) }

var (
	tensorShape        = native.NewFunc("tensor.shape")
	tensorStrides      = native.NewFunc("tensor.strides")
	tensorSize         = native.NewFunc("tensor.size")
	tensorDims         = native.NewFunc("tensor.dims")
	tensorNumel        = native.NewFunc("tensor.numel")
	tensorIsContiguous = native.NewFunc("tensor.is_contiguous") // an operator only in newer libtorch
	tensorDType        = native.NewFunc("tensor.dtype")
	tensorDevice       = native.NewFunc("tensor.device")
	tensorLayout       = native.NewFunc("tensor.layout")
	mulInPlace         = native.NewWrapper("aten::mul_.Tensor", "self other")
)

// query calls a function that takes only t, and reads its one result.
func query[T any](f *native.Func, t *Tensor, read func(*native.Call) T) T {
	c := f.Begin()
	c.Tensor(t.native())
	c.Run()
	defer c.End()
	return read(c)
}

// Shape returns the size of each dimension.
func (t *Tensor) Shape() []int { return query(tensorShape, t, (*native.Call).NextInts) }

// Strides returns, for each dimension, the distance in elements between neighbours.
func (t *Tensor) Strides() []int { return query(tensorStrides, t, (*native.Call).NextInts) }

// IsContiguous reports whether the elements lie in memory in row-major order, with no gaps.
func (t *Tensor) IsContiguous() bool { return query(tensorIsContiguous, t, (*native.Call).NextBool) }

// Dim returns the number of dimensions.
func (t *Tensor) Dim() int { return query(tensorDims, t, (*native.Call).NextInt) }

// Numel returns the number of elements.
func (t *Tensor) Numel() int { return query(tensorNumel, t, (*native.Call).NextInt) }

// Size returns the size of one dimension. A negative dim counts from the end.
func (t *Tensor) Size(dim int) int {
	c := tensorSize.Begin()
	c.Tensor(t.native())
	c.Int(dim)
	c.Run()
	defer c.End()
	return c.NextInt()
}

// DType returns the type of the elements.
func (t *Tensor) DType() DType {
	return DType(query(tensorDType, t, (*native.Call).Next).(native.DType))
}

// Device returns where the elements are.
func (t *Tensor) Device() Device {
	return Device(query(tensorDevice, t, (*native.Call).Next).(native.Device))
}

// Layout returns [Strided] for a dense tensor.
func (t *Tensor) Layout() Layout {
	return Layout(query(tensorLayout, t, (*native.Call).Next).(native.Layout))
}

// MulScalarInPlace multiplies t by a number, as Python's t.mul_(other) does. The operator
// aten::mul_.Scalar differs: it rounds the number to a 16-bit tensor's dtype first.
func (t *Tensor) MulScalarInPlace(other Scalar) *Tensor {
	c := mulInPlace.Begin()
	c.Tensor(t.native())
	c.Scalar(other)
	c.Run()
	c.End()
	return t
}
