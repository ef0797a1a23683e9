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
	c := cloner{map[place]reflect.Value{}, handles{}}
	torch.NoGrad(func() { torch.Scope(func() { c.separate(reflect.ValueOf(&model).Elem()) }) })
	return model
}

type cloner struct {
	copies  map[place]reflect.Value // by original
	handles handles
}

// separate replaces the parts that a variable shares with the original.
func (c cloner) separate(v reflect.Value) {
	if !worthVisiting(v.Type()) || v.IsZero() {
		return
	}
	if v.Type() == tensorType {
		v.Set(reflect.ValueOf(c.handles.first(v.Interface().(*torch.Tensor))))
	}
	at, refers := placeOf(v)
	if known, ok := c.copies[at]; refers && ok {
		v.Set(known)
		return
	}
	original := reflect.ValueOf(v.Interface())
	replace := func(with reflect.Value) {
		c.copies[at] = with
		v.Set(with)
	}
	switch v.Kind() {
	case reflect.Pointer:
		if t, ok := v.Interface().(*torch.Tensor); ok {
			replace(reflect.ValueOf(t.Clone().SetRequiresGrad(t.RequiresGrad()).Keep()))
		} else if to := v.Type().Elem(); isModule(to) || hidesState(v, to.PkgPath(), map[place]bool{}) {
			replace(reflect.New(to))
			v.Elem().Set(original.Elem())
			c.pairFields(original.Elem(), v.Elem())
			c.separate(v.Elem())
		}
	case reflect.Interface:
		v.Set(c.copyOf(original))
	case reflect.Struct:
		for _, f := range fieldsOf(v.Type()) {
			if !f.hidden {
				c.separate(addressOf(v, f).Elem())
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

// pairFields makes pointers to the fields of a struct lead to those of its copy.
func (c cloner) pairFields(original, copied reflect.Value) {
	if original.Kind() != reflect.Struct {
		return
	}
	for _, f := range fieldsOf(original.Type()) {
		from, to := addressOf(original, f), addressOf(copied, f)
		at, _ := placeOf(from)
		c.copies[at] = to
		c.pairFields(from.Elem(), to.Elem())
	}
}

// addressOf also reaches an embedded struct whose type is unexported.
func addressOf(owner reflect.Value, f field) reflect.Value {
	part := owner.Field(f.index)
	return reflect.NewAt(part.Type(), part.Addr().UnsafePointer())
}

func (c cloner) copyOf(v reflect.Value) reflect.Value {
	variable := reflect.New(v.Type()).Elem()
	variable.Set(v)
	c.separate(variable)
	return variable
}
