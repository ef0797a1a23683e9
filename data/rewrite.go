package data

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var tensorType = reflect.TypeFor[*torch.Tensor]()

// mapTensors returns v with f applied to each non-nil tensor, and leaves v as it was. A tensor's
// name is that of the nearest field or map key.
func mapTensors[V any](v V, f func(name string, t *torch.Tensor) *torch.Tensor) V {
	rewriter{tensor: f}.run(&v)
	return v
}

// rewriter replaces the tensors in a value. It copies only the containers that lead to a new one.
type rewriter struct {
	tensor func(name string, t *torch.Tensor) *torch.Tensor
	other  func(name string, v reflect.Value) // optional: sees the leaves that are not tensors
	open   *container
}

// container is a pointer, slice or map that is being visited.
type container struct {
	value  reflect.Value
	outer  *container
	cyclic bool
}

func (r rewriter) run(pointer any) { r.rewrite("", reflect.ValueOf(pointer).Elem()) }

// rewrite changes v, which is addressable and not shared, and reports whether it did.
func (r rewriter) rewrite(name string, v reflect.Value) (changed bool) {
	if v.Type() == tensorType {
		old := v.Interface().(*torch.Tensor)
		if old == nil {
			return false
		}
		replacement := r.tensor(name, old)
		v.Set(reflect.ValueOf(replacement))
		return replacement != old
	}
	if isLeaf(v.Type()) {
		if r.other != nil {
			r.other(name, v)
		}
		return false
	}
	switch v.Kind() {
	case reflect.Struct:
		for i := range v.NumField() {
			changed = r.rewrite(v.Type().Field(i).Name, field(v, i)) || changed
		}
		return changed
	case reflect.Array:
		return r.elements(name, v)
	case reflect.Interface:
		if v.IsNil() {
			return false
		}
		return r.replace(v, name, v.Elem(), func(inner reflect.Value) reflect.Value { return inner })
	default:
		return r.shared(name, v)
	}
}

// shared rewrites a pointer, slice or map, whose contents others may hold too.
func (r rewriter) shared(name string, v reflect.Value) (changed bool) {
	if v.IsNil() {
		return false
	}
	for c := r.open; c != nil; c = c.outer {
		if c.value.Type() == v.Type() && c.value.UnsafePointer() == v.UnsafePointer() {
			c.cyclic = true
			return false
		}
	}
	r.open = &container{value: v, outer: r.open}
	if changed = r.contents(name, v); changed && r.open.cyclic { // the way back would lead to the old tensors
		native.Fail("%s, a %s, holds tensors and contains itself: a batch cannot", describe(name), v.Type())
	}
	return changed
}

func (r rewriter) contents(name string, v reflect.Value) (changed bool) {
	var clone reflect.Value
	switch v.Kind() {
	case reflect.Pointer:
		return r.replace(v, name, v.Elem(), reflect.Value.Addr)
	case reflect.Slice:
		clone = reflect.MakeSlice(v.Type(), v.Len(), v.Len())
		reflect.Copy(clone, v)
		changed = r.elements(name, clone)
	default:
		clone = reflect.MakeMapWithSize(v.Type(), v.Len())
		for _, key := range sortedKeys(v) {
			item := copyOf(v.MapIndex(key))
			changed = r.rewrite(keyName(key), item) || changed
			clone.SetMapIndex(key, item)
		}
	}
	if changed {
		v.Set(clone)
	}
	return changed
}

func (r rewriter) replace(v reflect.Value, name string, inner reflect.Value, wrap func(reflect.Value) reflect.Value) bool {
	inner = copyOf(inner)
	changed := r.rewrite(name, inner)
	if changed {
		v.Set(wrap(inner))
	}
	return changed
}

func (r rewriter) elements(name string, v reflect.Value) (changed bool) {
	for i := range v.Len() {
		changed = r.rewrite(name, v.Index(i)) || changed
	}
	return changed
}

func copyOf(v reflect.Value) reflect.Value {
	c := reflect.New(v.Type()).Elem()
	c.Set(v)
	return c
}

// field returns a field of an addressable struct for reading and writing, even an unexported one.
func field(v reflect.Value, i int) reflect.Value {
	f := v.Field(i)
	if f.CanSet() {
		return f
	}
	return reflect.NewAt(f.Type(), unsafe.Pointer(f.UnsafeAddr())).Elem()
}

// sortedKeys keeps errors and the order of operations the same from run to run.
func sortedKeys(m reflect.Value) []reflect.Value {
	keys := m.MapKeys()
	slices.SortFunc(keys, func(a, b reflect.Value) int { return cmp.Compare(keyName(a), keyName(b)) })
	return keys
}

func keyName(key reflect.Value) string {
	if key.Kind() == reflect.String {
		return key.String()
	}
	return fmt.Sprint(key)
}

// plainName lets the key attention_mask and the field AttentionMask be the same name.
func plainName(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "")) }

func describe(name string) string {
	if name == "" {
		return "the value"
	}
	return "field " + name
}

var leaves sync.Map // reflect.Type to bool

// isLeaf reports whether no value of this type can hold a tensor.
func isLeaf(t reflect.Type) bool {
	known, ok := leaves.Load(t)
	if !ok {
		known = !reachesTensor(t, map[reflect.Type]bool{})
		leaves.Store(t, known)
	}
	return known.(bool)
}

func reachesTensor(t reflect.Type, seen map[reflect.Type]bool) bool {
	if t == tensorType || t.Kind() == reflect.Interface {
		return true
	}
	if seen[t] {
		return false
	}
	seen[t] = true
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		return reachesTensor(t.Elem(), seen)
	case reflect.Struct:
		for f := range t.Fields() {
			if reachesTensor(f.Type, seen) {
				return true
			}
		}
	default:
	}
	return false
}
