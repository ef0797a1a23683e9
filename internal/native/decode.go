package native

import (
	"math"
	"unsafe"
)

func (c *Call) word() uint64 {
	w := c.results[0]
	c.results = c.results[1:]
	return w
}

// NextTensor reads a result, which is nil for an undefined tensor.
func (c *Call) NextTensor() *Tensor {
	first := c.word()
	if first&0xff == tagNone {
		return nil
	}
	t := new(Tensor)
	r := reference{uintptr(c.word()), gpuCharge(first >> 8)}
	if c.local != nil && c.local.depth > 0 {
		s := c.local.innermost()
		t.handle.init(r, s.owner)
		s.add(t)
	} else {
		t.handle.init(r, 0)
		t.handle.collectLater()
	}
	c.made = true
	return t
}

// NextTensors reads a result.
func (c *Call) NextTensors() []*Tensor {
	list := make([]*Tensor, c.word()>>8)
	for i := range list {
		list[i] = c.NextTensor()
	}
	return list
}

// NextInt reads a result.
func (c *Call) NextInt() int {
	c.word()
	return int(c.word())
}

// NextInts reads a result.
func (c *Call) NextInts() []int {
	list := make([]int, c.word()>>8)
	for i := range list {
		list[i] = c.NextInt()
	}
	return list
}

// NextFloat reads a result.
func (c *Call) NextFloat() float64 {
	c.word()
	return math.Float64frombits(c.word())
}

// NextBool reads a result.
func (c *Call) NextBool() bool { return c.word()>>8 != 0 }

// NextString reads a result.
func (c *Call) NextString() string {
	size := int(c.word() >> 8)
	text := string(bytesOf(c.results)[:size])
	c.results = c.results[(size+7)/8:]
	return text
}

// Next reads a result of any type, as [Values] describes.
func (c *Call) Next() any {
	switch c.results[0] & 0xff {
	case tagBool:
		return c.NextBool()
	case tagInt:
		return c.NextInt()
	case tagFloat:
		return c.NextFloat()
	case tagString:
		return c.NextString()
	case tagTensor:
		return c.NextTensor()
	}
	first := c.word()
	aux := first >> 8
	switch first & 0xff {
	case tagComplex:
		re := math.Float64frombits(c.word())
		return complex(re, math.Float64frombits(c.word()))
	case tagObject:
		o := new(Object)
		o.handle.init(reference{address: uintptr(c.word())}, 0)
		o.handle.collectLater()
		return o
	case tagDType:
		return DType(aux)
	case tagDevice:
		return Device(aux)
	case tagLayout:
		return Layout(aux)
	case tagMemoryFormat:
		return MemoryFormat(aux)
	case tagList:
		list := make(Values, aux)
		for i := range list {
			list[i] = c.Next()
		}
		return list
	}
	return nil
}

// Rest reads all the results that are left.
func (c *Call) Rest() Values {
	var values Values
	for len(c.results) > 0 {
		values = append(values, c.Next())
	}
	return values
}

// Values are results of the shim. Each is nil, bool, int, float64, complex128, string, *Tensor,
// *Object, DType, Device, Layout, MemoryFormat, or Values for a list.
type Values []any

// Tensor returns value i, which may be nil.
func (v Values) Tensor(i int) *Tensor { return orNil[Tensor](v[i]) }

// Object returns value i, which may be nil.
func (v Values) Object(i int) *Object { return orNil[Object](v[i]) }

// Int returns value i.
func (v Values) Int(i int) int { return v[i].(int) }

// Float returns value i.
func (v Values) Float(i int) float64 { return v[i].(float64) }

// Bool returns value i.
func (v Values) Bool(i int) bool { return v[i].(bool) }

// String returns value i.
func (v Values) String(i int) string { return v[i].(string) }

// List returns value i.
func (v Values) List(i int) Values { return v[i].(Values) }

// Ints returns value i.
func (v Values) Ints(i int) []int { return each(v.List(i), Values.Int) }

// Tensors returns value i.
func (v Values) Tensors(i int) []*Tensor { return each(v.List(i), Values.Tensor) }

func orNil[T any](v any) *T {
	if v == nil {
		return nil
	}
	return v.(*T)
}

func each[T any](list Values, get func(Values, int) T) []T {
	out := make([]T, len(list))
	for i := range out {
		out[i] = get(list, i)
	}
	return out
}

// anyTensor is Tensor or torch.Tensor.
type anyTensor interface{ ~struct{ handle handle } }

// As converts between []*Tensor and []*torch.Tensor without a copy.
func As[To, From anyTensor](list []*From) []*To { return *(*[]*To)(unsafe.Pointer(&list)) }
