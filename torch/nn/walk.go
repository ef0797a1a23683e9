package nn

import (
	"reflect"
	"slices"
	"strconv"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/tree"
	"github.com/gallop-ml/gallop/torch"
)

// inventory is all that a model holds, in PyTorch's order.
type inventory struct {
	tensors []entry       // a tied one under each of its names
	modules []namedModule // a shared one under each of its names
	modes   []*Mode
	// The fields that are parametrised, if they can be set.
	placeholders []reflect.Value

	funcVariables map[string]reflect.Value // those of type Layer that hold a Func, by path

	open    []tree.Place // the path to the current value, which ends cycles
	keys    map[string]bool
	handles handles
}

type entry struct {
	torch.NamedTensor
	role role
}

type namedModule struct {
	name   string
	module any
}

// identity is equal for the entries of one module.
func (m namedModule) identity() any {
	if reflect.TypeOf(m.module).Kind() == reflect.Pointer {
		return m.module
	}
	return new(int) // a value is nobody else's
}

// node is a value on the way to tensors.
type node struct {
	value reflect.Value
	path  string
	role  role

	wrapper bool // it is part of its module, and not a module itself
}

// at returns a node that inherits n's role.
func (n node) at(key string, value reflect.Value) node {
	return node{value: value, path: join(n.path, key), role: n.role}
}

func survey(model any) *inventory {
	root := reflect.ValueOf(model)
	if root.Kind() == reflect.String {
		native.Fail("nn: %q is a path, and not a model: nn.Match gives the modules that fit a path", model)
	}
	if root.Kind() != reflect.Pointer || root.Type().Elem().Kind() != reflect.Struct || root.Type() == tensorType {
		native.Fail("nn: a model is a pointer to a struct, not a %T", model)
	}
	if root.IsNil() {
		native.Fail("nn: the model is a nil %T", model)
	}
	inv := &inventory{funcVariables: map[string]reflect.Value{}, keys: map[string]bool{}, handles: handles{}}
	if !isModule(root.Type().Elem()) {
		inv.addModule(root.Elem(), "")
	}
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
	case namedTensorType:
		for _, named := range v.Interface().([]torch.NamedTensor) {
			inv.visit(n.at(named.Name, reflect.ValueOf(named.Tensor)))
		}
		return
	}
	defer inv.leave(len(inv.open))
	if v.Kind() != reflect.Struct && !inv.enter(v) {
		return
	}
	if v.Type() == namedModuleType {
		for i, named := range v.Interface().([]NamedModule) {
			inv.visit(n.at(named.Name, v.Index(i).FieldByName("Module")))
		}
		return
	}
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		if v.Type() == layerType && v.CanSet() && v.Elem().Kind() == reflect.Func {
			inv.funcVariables[n.path] = v
		}
		inv.visit(n.at("", v.Elem()))
	case reflect.Func:
		if !v.IsNil() && isModule(v.Type()) {
			inv.addModule(v, n.path)
		}
	case reflect.Struct:
		if worthVisiting(v.Type()) {
			for _, part := range inv.visitOwn(n, nil) {
				inv.visit(part)
			}
		}
	case reflect.Slice, reflect.Array:
		if worthVisiting(v.Type().Elem()) {
			for i := range v.Len() {
				inv.visit(n.at(strconv.Itoa(i), v.Index(i)))
			}
		}
	case reflect.Map:
		if worthVisiting(v.Type().Elem()) {
			inv.visitMap(n)
		}
	default:
	}
}

// enter adds a value to the open path, unless that would close a cycle.
func (inv *inventory) enter(v reflect.Value) bool {
	if v.Kind() == reflect.Pointer && v.Type().Elem().Kind() == reflect.Struct {
		return true // the struct itself is entered, however it is reached
	}
	if v.Kind() == reflect.Struct && v.CanAddr() {
		v = v.Addr()
	}
	if at, ok := tree.PlaceOf(v); ok {
		if slices.Contains(inv.open, at) {
			return false
		}
		inv.open = append(inv.open, at)
	}
	return true
}

func (inv *inventory) leave(depth int) { inv.open = inv.open[:depth] }

// visitOwn takes the tensors of a struct and of those that it embeds, and appends the other fields
// to parts.
func (inv *inventory) visitOwn(n node, parts []node) []node {
	if !n.value.IsValid() || !inv.enter(n.value) {
		return parts
	}
	t := n.value.Type()
	if t == tensorType.Elem() {
		native.Fail("nn: %q holds a torch.Tensor: use a *torch.Tensor", n.path)
	}
	if t == modeType {
		if !n.value.CanAddr() {
			native.Fail("nn: %q is held by value in a map or interface, so its mode cannot change: hold a pointer to it", n.path)
		}
		inv.modes = append(inv.modes, (*Mode)(n.value.Addr().UnsafePointer()))
		return parts
	}
	if t == hooksType {
		return appendWrappers(parts, n, (*chain)(n.value.Field(0).UnsafePointer()))
	}
	if isModule(t) && !n.wrapper {
		inv.addModule(n.value, n.path)
	}
	if keepsHooksAside[t] && n.value.CanAddr() {
		parts = appendWrappers(parts, n, chainOf(reflect.NewAt(t, n.value.Addr().UnsafePointer()).Interface().(hooked)))
	}
	var originals []node // which PyTorch lists last
	for _, f := range fieldsOf(t) {
		part := n.at(f.key, n.value.Field(f.index))
		part.role = max(n.role, f.role)
		switch of := part.value.Type(); {
		case f.hidden:
			if holdsState(part.value, f.pkg) {
				native.Fail("nn: field %s of %s is unexported, so what it holds would not be trained, saved or switched to evaluation: "+
					"export it, or tag it (or the field that holds this struct) `nn:\"-\"`", f.goName, t)
			}
		case of == tensorType && parametrizedOf(part.value.Interface().(*torch.Tensor)) != nil:
			owner := node{path: n.path, role: part.role}
			originals = append(originals, parametrizedOf(part.value.Interface().(*torch.Tensor)).nodes(owner, f.key)...)
			if part.value.CanSet() {
				inv.placeholders = append(inv.placeholders, part.value)
			}
		case of == tensorType || of == namedTensorType && f.key == "":
			inv.visit(part)
		case f.embedded:
			parts = inv.visitOwn(part.at("", reflect.Indirect(part.value)), parts)
		default:
			parts = append(parts, part)
		}
	}
	return append(parts, originals...)
}

// appendWrappers starts from the innermost, so that a new wrapper's tensors come after the older ones'.
func appendWrappers(parts []node, module node, wrappers *chain) []node {
	for _, l := range slices.Backward(wrappers.all()) {
		part := module.at("", reflect.Indirect(reflect.ValueOf(l.wrapper)))
		part.wrapper = true
		parts = append(parts, part)
	}
	return parts
}

func (inv *inventory) visitMap(n node) {
	zero := reflect.Zero(n.value.Type().Key())
	if !zero.CanInt() && !zero.CanUint() && zero.Kind() != reflect.String {
		if n.value.Len() > 0 && holdsState(n.value, "") {
			native.Fail("nn: %q is a %s, whose keys make no names: use string or integer keys, or tag it `nn:\"-\"`", n.path, n.value.Type())
		}
		return
	}
	for _, key := range tree.SortedKeys(n.value) {
		inv.visit(n.at(keyName(key), n.value.MapIndex(key)))
	}
}

// keyName gives an integer as a number, whatever its String method says.
func keyName(key reflect.Value) string {
	switch {
	case key.CanInt():
		return strconv.FormatInt(key.Int(), 10)
	case key.CanUint():
		return strconv.FormatUint(key.Uint(), 10)
	}
	return key.String()
}

func (inv *inventory) addTensor(key string, t *torch.Tensor, r role) {
	if parametrizedOf(t) != nil {
		native.Fail("nn: %q is parametrised, which only a struct's own field can be", key)
	}
	if inv.keys[key] {
		native.Fail("nn: two tensors have the key %q: rename one with a tag, as in `nn:\"other\"`", key)
	}
	inv.keys[key] = true
	inv.tensors = append(inv.tensors, entry{torch.NamedTensor{Name: key, Tensor: inv.handles.first(t)}, r})
}

// handles finds ties that are made of two handles to one tensor, such as w and w.Contiguous().
type handles map[uintptr]*torch.Tensor

// first returns the first handle that was seen for t's tensor.
func (h handles) first(t *torch.Tensor) *torch.Tensor {
	id := (*native.Tensor)(t).Identity()
	if id == 0 || h[id] == nil {
		h[id] = t
	}
	return h[id]
}

func (inv *inventory) addModule(v reflect.Value, name string) {
	if v.Kind() == reflect.Struct && v.CanAddr() {
		v = v.Addr()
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
	return t.Elem() != hooksType && (ok || t.Implements(hookedType) || state.In(t) == tree.Declared)
}

func worthVisiting(t reflect.Type) bool { return state.In(t) != tree.Absent || isModule(t) }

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
