package checkpoint

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/gallop-ml/gallop/internal/tree"
	"github.com/gallop-ml/gallop/torch"
)

// opaque finds what JSON would silently turn into {}: a tensor, or a part such as an optimizer.
var opaque = tree.Search{Ignore: isLeftOut, Target: func(t reflect.Type) (tree.Presence, bool) {
	switch {
	case encodesItself(t):
		return tree.Absent, true
	case t == reflect.TypeFor[torch.Tensor](), hasOnlyHiddenFields(t) && reflect.PointerTo(t).Implements(reflect.TypeFor[Stateful]()):
		return tree.Declared, true
	}
	return tree.Absent, false
}}

// checkPlain refuses a value that JSON would lose a piece of. It goes by type where it can, so that a
// field that is filled later is refused now.
func checkPlain(v reflect.Value) error {
	found := false
	walker := tree.Walker{Ignore: isLeftOut, Visit: func(v reflect.Value) bool {
		presence := opaque.In(v.Type())
		found = found || presence == tree.Declared
		return presence == tree.Possible
	}}
	walker.Walk(v)
	if !found {
		return nil
	}
	return fmt.Errorf("checkpoint.Value saves only JSON, and would lose the tensors or other state in this %v: "+
		"put the state dict, tensor, model or optimizer itself in the checkpoint.State, or tag its field `json:\"-\"`", v.Type())
}

func isLeftOut(field reflect.StructField) bool {
	return field.Tag.Get("json") == "-" || !field.IsExported() && !field.Anonymous
}

func hasOnlyHiddenFields(t reflect.Type) bool {
	return t.Kind() == reflect.Struct && t.NumField() > 0 && !slices.ContainsFunc(reflect.VisibleFields(t), reflect.StructField.IsExported)
}
