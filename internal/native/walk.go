package native

import (
	"reflect"

	"github.com/gallop-ml/gallop/internal/tree"
)

// Walk calls visit for each non-nil tensor that v holds, through pointers, interfaces, structs
// (unexported fields too), slices, arrays and map values.
func Walk(v any, visit func(*Tensor)) {
	walker := tree.Walker{Visit: func(v reflect.Value) bool {
		if tensors.In(v.Type()) == tree.Absent {
			return false
		}
		if !isTensor(v.Type()) {
			return true
		}
		if !v.IsNil() {
			visit((*Tensor)(v.UnsafePointer()))
		}
		return false
	}}
	walker.Walk(reflect.ValueOf(v))
}

var tensors = tree.Search{Target: func(t reflect.Type) (tree.Presence, bool) { return tree.Declared, isTensor(t) }}

// isTensor is also true of *torch.Tensor, which this package cannot name.
func isTensor(t reflect.Type) bool {
	return t.Kind() == reflect.Pointer && t.Elem().ConvertibleTo(reflect.TypeFor[Tensor]()) && t.Elem() != reflect.TypeFor[Object]()
}
