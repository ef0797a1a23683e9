package nn

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"unsafe"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// inventory is all that a model holds, in PyTorch's order.
type inventory struct {
	tensors []entry       // a tied one under each of its names
	modules []namedModule // each once
	modes   []*Mode

	open    map[place]bool // the path to the current value, which ends cycles
	yielded map[place]bool
	keys    map[string]bool
}

type entry struct {
	torch.NamedTensor
	role role
}

type namedModule struct {
	name   string
	module any
}

// node is a value on the way to tensors.
type node struct {
	value reflect.Value
	path  string
	role  role
}

// place identifies what a pointer, map or slice refers to.
type place struct {
	address unsafe.Pointer
	length  int
	of      reflect.Type
}

func placeOf(v reflect.Value) (place, bool) {
	switch v.Kind() {
	case reflect.Pointer, reflect.Map:
		return place{v.UnsafePointer(), 0, v.Type()}, true
	case reflect.Slice:
		return place{v.UnsafePointer(), v.Len(), v.Type()}, true
	default:
		return place{}, false
	}
}

func survey(model any) *inventory {
	root := reflect.ValueOf(model)
	if root.Kind() != reflect.Pointer || root.Type().Elem().Kind() != reflect.Struct || root.Type() == tensorType {
		native.Fail("nn: a model is a pointer to a struct, not a %T", model)
	}
	if root.IsNil() {
		native.Fail("nn: the model is a nil %T", model)
	}
	inv := &inventory{open: map[place]bool{}, yielded: map[place]bool{}, keys: map[string]bool{}}
	inv.addModule(root.Elem(), "")
	inv.visit(node{value: root})
	return inv
}

func join(path, key string) string {
	if path == "" || key == "" {
		return path + key
	}
	return path + "." + key
}

func (inv *inventory) visit(n node) {
	v := n.value
	if !v.IsValid() || v.Type() == tensorType && v.IsNil() {
		return
	}
	switch v.Type() {
	case tensorType:
		inv.addTensor(n.path, v.Interface().(*torch.Tensor), n.role)
		return
	case tensorType.Elem():
		native.Fail("nn: %q holds a torch.Tensor: use a *torch.Tensor", n.path)
	case namedTensorType:
		for _, named := range v.Interface().([]torch.NamedTensor) {
			inv.visit(node{reflect.ValueOf(named.Tensor), join(n.path, named.Name), n.role})
		}
		return
	}
	if at, ok := placeOf(v); ok {
		if inv.open[at] {
			return
		}
		inv.open[at] = true
		defer delete(inv.open, at)
	}
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		inv.visit(node{v.Elem(), n.path, n.role})
	case reflect.Func:
		if !v.IsNil() && isModule(v.Type()) {
			inv.addModule(v, n.path)
		}
	case reflect.Struct:
		inv.visitStruct(n)
	case reflect.Slice, reflect.Array:
		if worthVisiting(v.Type().Elem()) {
			for i := range v.Len() {
				inv.visit(node{v.Index(i), join(n.path, strconv.Itoa(i)), n.role})
			}
		}
	case reflect.Map:
		if worthVisiting(v.Type().Elem()) {
			inv.visitMap(n)
		}
	default:
	}
}

func (inv *inventory) visitStruct(n node) {
	if !worthVisiting(n.value.Type()) {
		return
	}
	parts := inv.visitOwn(n, nil)
	for _, part := range parts {
		inv.visit(part)
	}
}

// visitOwn takes the tensors of a struct and of those that it embeds, and appends the other fields
// to parts.
func (inv *inventory) visitOwn(n node, parts []node) []node {
	t := n.value.Type()
	if t == modeType {
		if !n.value.CanAddr() {
			native.Fail("nn: %q is held by value in a map or interface, so its mode cannot change: hold a pointer to it", n.path)
		}
		inv.modes = append(inv.modes, (*Mode)(n.value.Addr().UnsafePointer()))
		return parts
	}
	if isModule(t) {
		inv.addModule(n.value, n.path)
	}
	for _, f := range fieldsOf(t) {
		part := node{n.value.Field(f.index), join(n.path, f.key), max(n.role, f.role)}
		switch of := part.value.Type(); {
		case f.hidden:
			if contentOf(of) != holdsNothing && hidesState(part.value, t.PkgPath(), map[place]bool{}) {
				native.Fail("nn: field %s of %s is unexported, so what it holds would not be trained, saved or switched to evaluation: "+
					"export it, or tag it (or the field that holds this struct) `nn:\"-\"`", f.goName, t)
			}
		case of == tensorType || of == namedTensorType && f.key == "":
			inv.visit(part)
		case f.embedded && of.Kind() == reflect.Struct:
			parts = inv.visitOwn(part, parts)
		case f.embedded:
			if at, _ := placeOf(part.value); !part.value.IsNil() && !inv.open[at] {
				inv.open[at] = true
				parts = inv.visitOwn(node{part.value.Elem(), part.path, part.role}, parts)
				delete(inv.open, at)
			}
		default:
			parts = append(parts, part)
		}
	}
	return parts
}

func (inv *inventory) visitMap(n node) {
	keys := n.value.MapKeys()
	slices.SortFunc(keys, func(a, b reflect.Value) int {
		switch {
		case a.CanInt():
			return cmp.Compare(a.Int(), b.Int())
		case a.CanUint():
			return cmp.Compare(a.Uint(), b.Uint())
		}
		return cmp.Compare(a.String(), b.String())
	})
	for _, key := range keys {
		var name string
		switch {
		case key.CanInt():
			name = fmt.Sprint(key.Int())
		case key.CanUint():
			name = fmt.Sprint(key.Uint())
		case key.Kind() == reflect.String:
			name = key.String()
		case hidesState(n.value, "", map[place]bool{}):
			native.Fail("nn: %q is a %s, whose keys make no names: use string or integer keys, or tag it `nn:\"-\"`", n.path, n.value.Type())
		default:
			return
		}
		inv.visit(node{n.value.MapIndex(key), join(n.path, name), n.role})
	}
}

func (inv *inventory) addTensor(key string, t *torch.Tensor, r role) {
	if inv.keys[key] {
		native.Fail("nn: two tensors have the key %q: rename one with a tag, as in `nn:\"other\"`", key)
	}
	inv.keys[key] = true
	inv.tensors = append(inv.tensors, entry{torch.NamedTensor{Name: key, Tensor: t}, r})
}

func (inv *inventory) addModule(v reflect.Value, name string) {
	if v.Kind() == reflect.Struct && v.CanAddr() {
		v = v.Addr()
		at, _ := placeOf(v)
		if inv.yielded[at] {
			return
		}
		inv.yielded[at] = true
	}
	if v.CanInterface() { // an embedded struct of an unexported type cannot
		inv.modules = append(inv.modules, namedModule{name, v.Interface()})
	}
}

// isModule tells a part of a model from, say, its configuration.
func isModule(t reflect.Type) bool {
	if t.Kind() != reflect.Pointer {
		t = reflect.PointerTo(t)
	}
	_, ok := t.MethodByName("Forward")
	return ok || contentOf(t) == holdsState
}

func worthVisiting(t reflect.Type) bool { return contentOf(t) != holdsNothing || isModule(t) }

// distinct returns the tensors that have one of the roles, each under its first name.
func (inv *inventory) distinct(roles ...role) []torch.NamedTensor {
	var list []torch.NamedTensor
	seen := map[*torch.Tensor]bool{}
	for _, e := range inv.tensors {
		if slices.Contains(roles, e.role) && !seen[e.Tensor] {
			seen[e.Tensor] = true
			list = append(list, e.NamedTensor)
		}
	}
	return list
}
