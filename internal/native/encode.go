package native

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"unsafe"
)

// These are libtorch's enumerations, coded as gallop.h says.
type (
	// DType is an element type.
	DType uint8
	// Device is a kind of device and an index.
	Device uint16
	// Layout is a tensor's layout.
	Layout uint8
	// MemoryFormat is an order of dimensions in memory.
	MemoryFormat uint8
)

func (c *Call) put(tag, aux uint64) { c.args = append(c.args, tag|aux<<8) }

func (c *Call) none() { c.put(tagNone, 0) }

func (c *Call) refuse(err error) {
	if c.err == nil {
		c.err = err
	}
	c.none()
}

// Bool adds an argument.
func (c *Call) Bool(v bool) {
	if v {
		c.put(tagBool, 1)
	} else {
		c.put(tagBool, 0)
	}
}

// Int adds an argument.
func (c *Call) Int(v int) { c.args = append(c.args, tagInt, uint64(v)) }

// Float adds an argument.
func (c *Call) Float(v float64) { c.args = append(c.args, tagFloat, math.Float64bits(v)) }

// String adds an argument.
func (c *Call) String(v string) {
	c.put(tagString, uint64(len(v)))
	start := len(c.args)
	c.args = append(c.args, make([]uint64, (len(v)+7)/8)...)
	copy(bytesOf(c.args[start:]), v)
}

func bytesOf(words []uint64) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(words))), 8*len(words))
}

// Ints adds an argument.
func (c *Call) Ints(list []int) {
	c.put(tagList, uint64(len(list)))
	for _, v := range list {
		c.Int(v)
	}
}

// ListOrNone adds an optional list, for which nil means none.
func ListOrNone[T any](c *Call, list []T) {
	if list == nil {
		c.none()
	} else {
		c.Value(list)
	}
}

// Tensor adds an argument, which may be nil.
func (c *Call) Tensor(t *Tensor) {
	if t == nil {
		c.none()
		return
	}
	c.hold(tagTensor, &t.handle, "tensor")
}

// Tensors adds an argument.
func (c *Call) Tensors(list []*Tensor) {
	c.put(tagList, uint64(len(list)))
	for _, t := range list {
		c.Tensor(t)
	}
}

func (c *Call) hold(tag uint64, h *handle, kind string) {
	if err := h.hold(kind); err != nil {
		c.refuse(err)
		return
	}
	c.held = append(c.held, h)
	c.args = append(c.args, tag, uint64(h.address))
}

// Named says that the next argument is for the parameter with this name.
func (c *Call) Named(name string) {
	c.put(tagNamed, 0)
	c.String(name)
}

// Scalar adds a number or a bool, without making it escape to the heap.
func (c *Call) Scalar(v any) {
	if v == nil {
		c.none()
	} else if !c.scalar(reflect.ValueOf(v)) {
		c.refuse(errors.New("expected a number but got a " + reflect.TypeOf(v).String()))
	}
}

func (c *Call) scalar(v reflect.Value) bool {
	switch {
	case v.CanInt():
		c.Int(int(v.Int()))
	case v.CanFloat():
		c.Float(v.Float())
	case v.CanUint():
		// Shim functions take seeds by their bits, but to an operator this would be a negative number.
		if v.Uint() > math.MaxInt64 && c.function.operator {
			c.refuse(fmt.Errorf("%d is too large: libtorch's integers are signed", v.Uint()))
			break
		}
		c.Int(int(v.Uint()))
	case v.CanComplex():
		z := v.Complex()
		c.args = append(c.args, tagComplex, math.Float64bits(real(z)), math.Float64bits(imag(z)))
	case v.Kind() == reflect.Bool:
		c.Bool(v.Bool())
	default:
		return false
	}
	return true
}

// Value adds an argument of any type that the package comment lists.
func (c *Call) Value(v any) {
	switch v := v.(type) {
	case nil:
		c.none()
	case string:
		c.String(v)
	case []int:
		c.Ints(v)
	case []byte:
		if c.function.operator {
			c.reflected(reflect.ValueOf(v))
		} else {
			c.data = v
		}
	case *Tensor:
		c.Tensor(v)
	case *Object:
		if v == nil {
			c.none()
		} else {
			c.hold(tagObject, &v.handle, "object")
		}
	case DType:
		c.put(tagDType, uint64(v))
	case Device:
		c.put(tagDevice, uint64(v))
	case Layout:
		c.put(tagLayout, uint64(v))
	case MemoryFormat:
		c.put(tagMemoryFormat, uint64(v))
	case Callback:
		c.callback(v)
	default:
		if !binding.Encode(c, v) {
			c.reflected(reflect.ValueOf(v))
		}
	}
}

func (c *Call) reflected(v reflect.Value) {
	switch {
	case c.scalar(v):
	case v.Kind() == reflect.String:
		c.String(v.String())
	case v.Kind() == reflect.Slice || v.Kind() == reflect.Array:
		c.put(tagList, uint64(v.Len()))
		for i := range v.Len() {
			c.Value(v.Index(i).Interface())
		}
	case v.Kind() == reflect.Pointer && v.IsNil():
		c.none()
	case v.Kind() == reflect.Pointer && v.Elem().Kind() != reflect.Struct:
		c.Value(v.Elem().Interface())
	default:
		c.refuse(fmt.Errorf("a %s cannot be passed to libtorch", v.Type()))
	}
}

// Options adds optional arguments, leaving out nil ones.
func Options[Option any](c *Call, options []Option) {
	for _, option := range options {
		start := len(c.args)
		c.Value(option)
		if c.args[start] == tagNone {
			c.args = c.args[:start]
		}
	}
}
