package torch

import "github.com/gallop-ml/gallop/internal/native"

func init() { native.Bind(native.Binding{Encode: encode, Error: newError}) }

func encode(c *native.Call, v any) bool {
	switch v := v.(type) {
	case *Tensor:
		c.Tensor(v.native())
	case []*Tensor:
		c.Tensors(native.As[native.Tensor](v))
	case DType:
		c.Value(native.DType(v))
	case Device:
		c.Value(native.Device(v))
	case Layout:
		c.Value(native.Layout(v))
	case MemoryFormat:
		c.Value(native.MemoryFormat(v))
	case *Generator:
		c.Value(v.native())
	case namedArg:
		c.Named(v.name)
		c.Value(v.value)
	default:
		return false
	}
	return true
}

// decode gives a result of the shim its public type.
func decode(v any) any {
	switch v := v.(type) {
	case *native.Tensor:
		return (*Tensor)(v)
	case native.DType:
		return DType(v)
	case native.Device:
		return Device(v)
	case native.Layout:
		return Layout(v)
	case native.MemoryFormat:
		return MemoryFormat(v)
	case native.Values:
		list := make([]any, len(v))
		for i, item := range v {
			list[i] = decode(item)
		}
		return list
	}
	return v
}
