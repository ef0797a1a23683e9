package nn

import (
	"reflect"

	"github.com/gallop-ml/gallop/torch"
)

// Clone returns a copy of a model with parameters, buffers and modes of its own, and no gradients.
// What was tied stays tied within the copy. Other fields, and those tagged "-", are copied as an
// assignment would.
func Clone[Model any](model Model) Model {
	survey(model) // refuses what a copy would silently share
	c := cloner{}
	torch.NoGrad(func() { torch.Scope(func() { c.separate(reflect.ValueOf(&model).Elem()) }) })
	return model
}

// cloner maps what has been copied to its copy.
type cloner map[place]reflect.Value

// separate replaces the parts that a variable shares with the original.
func (c cloner) separate(v reflect.Value) {
	if !worthVisiting(v.Type()) || v.IsZero() {
		return
	}
	at, refers := placeOf(v)
	if known, ok := c[at]; refers && ok {
		v.Set(known)
		return
	}
	original := reflect.ValueOf(v.Interface())
	replace := func(with reflect.Value) {
		c[at] = with
		v.Set(with)
	}
	switch v.Kind() {
	case reflect.Pointer:
		if t, ok := v.Interface().(*torch.Tensor); ok {
			replace(reflect.ValueOf(t.Clone().SetRequiresGrad(t.RequiresGrad()).Keep()))
		} else if worthVisiting(v.Type().Elem()) {
			replace(reflect.New(v.Type().Elem()))
			v.Elem().Set(original.Elem())
			c.separate(v.Elem())
		}
	case reflect.Interface:
		v.Set(c.copyOf(original))
	case reflect.Struct:
		for _, f := range fieldsOf(v.Type()) {
			if part := v.Field(f.index); !f.hidden {
				// NewAt reaches an embedded struct whose type is unexported.
				c.separate(reflect.NewAt(part.Type(), part.Addr().UnsafePointer()).Elem())
			}
		}
	case reflect.Map:
		replace(reflect.MakeMap(v.Type()))
		for key, item := range original.Seq2() {
			v.SetMapIndex(key, c.copyOf(item))
		}
	case reflect.Slice:
		replace(reflect.MakeSlice(v.Type(), v.Len(), v.Len()))
		reflect.Copy(v, original)
		fallthrough
	case reflect.Array:
		for i := range v.Len() {
			c.separate(v.Index(i))
		}
	default:
	}
}

func (c cloner) copyOf(v reflect.Value) reflect.Value {
	variable := reflect.New(v.Type()).Elem()
	variable.Set(v)
	c.separate(variable)
	return variable
}
