// Package tree is the reflection with which Gallop finds tensors in a program's own types: the
// result of a scope, a batch, or a model. A value is a tree whose branches are pointers, interfaces,
// struct fields, slice and array elements, and map values. Unexported fields count.
//
// The package knows nothing of tensors. Each caller says what it looks for, with a [Search], and
// what it does there.
package tree

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"unsafe"
)

// A Place identifies what a pointer, map or slice refers to. Meeting one again means a shared part or
// a cycle.
type Place struct {
	address unsafe.Pointer
	length  int
	of      reflect.Type // a struct and its first field have one address
}

// PlaceOf returns false for a value that refers to nothing else.
func PlaceOf(v reflect.Value) (Place, bool) {
	switch v.Kind() {
	case reflect.Pointer, reflect.Map:
		return Place{v.UnsafePointer(), 0, v.Type()}, true
	case reflect.Slice:
		return Place{v.UnsafePointer(), v.Len(), v.Type()}, true
	default:
		return Place{}, false
	}
}

// Field returns a field of an addressable struct for reading and writing, even an unexported one.
func Field(v reflect.Value, i int) reflect.Value {
	f := v.Field(i)
	if f.CanSet() {
		return f
	}
	return reflect.NewAt(f.Type(), unsafe.Pointer(f.UnsafeAddr())).Elem()
}

// Variable returns a new variable that holds v.
func Variable(v reflect.Value) reflect.Value {
	variable := reflect.New(v.Type()).Elem()
	variable.Set(v)
	return variable
}

// SortedKeys gives a map one order, on every rank and in every run: integers by value, and other keys
// by [KeyName].
func SortedKeys(m reflect.Value) []reflect.Value {
	keys := m.MapKeys()
	slices.SortFunc(keys, func(a, b reflect.Value) int {
		switch {
		case a.CanInt():
			return cmp.Compare(a.Int(), b.Int())
		case a.CanUint():
			return cmp.Compare(a.Uint(), b.Uint())
		}
		return cmp.Compare(KeyName(a), KeyName(b))
	})
	return keys
}

// KeyName returns a map's key as text.
func KeyName(key reflect.Value) string {
	if key.Kind() == reflect.String {
		return key.String()
	}
	return fmt.Sprint(key)
}
