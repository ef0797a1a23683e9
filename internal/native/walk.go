package native

import (
	"reflect"
	"sync"
	"unsafe"
)

// Walk calls visit for each non-nil tensor that v holds, through pointers, interfaces, structs
// (unexported fields too), slices, arrays and map values.
func Walk(v any, visit func(*Tensor)) {
	w := walker{visit: visit}
	w.walk(reflect.ValueOf(v))
}

type walker struct {
	visit func(*Tensor)
	seen  map[place]bool
}

type place struct {
	address unsafe.Pointer
	length  int
	of      reflect.Type
}

var tensorType = reflect.TypeFor[Tensor]()

func (w *walker) walk(v reflect.Value) {
	if !v.IsValid() {
		return
	}
	switch contentOf(v.Type()) {
	case noTensor:
		return
	case isTensor:
		if !v.IsNil() {
			w.visit((*Tensor)(v.UnsafePointer()))
		}
		return
	case mayHoldTensors:
	}
	if !w.firstVisit(v) {
		return
	}
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		w.walk(v.Elem())
	case reflect.Struct:
		for i := range v.NumField() {
			w.walk(v.Field(i))
		}
	case reflect.Map:
		for entry := v.MapRange(); entry.Next(); {
			w.walk(entry.Value())
		}
	default:
		for i := range v.Len() {
			w.walk(v.Index(i))
		}
	}
}

// firstVisit ends cycles.
func (w *walker) firstVisit(v reflect.Value) bool {
	at := place{of: v.Type()}
	switch v.Kind() {
	case reflect.Slice:
		at.length = v.Len()
	case reflect.Pointer, reflect.Map:
	default:
		return true
	}
	if at.address = v.UnsafePointer(); w.seen[at] {
		return false
	}
	if w.seen == nil {
		w.seen = map[place]bool{}
	}
	w.seen[at] = true
	return true
}

type content int

const (
	noTensor content = iota
	isTensor
	mayHoldTensors
)

var contents sync.Map // reflect.Type to content

func contentOf(t reflect.Type) content {
	if known, ok := contents.Load(t); ok {
		return known.(content)
	}
	found := classify(t, map[reflect.Type]bool{})
	contents.Store(t, found)
	return found
}

func classify(t reflect.Type, open map[reflect.Type]bool) content {
	if open[t] {
		return noTensor
	}
	open[t] = true
	switch t.Kind() {
	case reflect.Interface:
		return mayHoldTensors
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		if t.Kind() == reflect.Pointer && t.Elem().ConvertibleTo(tensorType) && t.Elem() != reflect.TypeFor[Object]() {
			return isTensor
		}
		if classify(t.Elem(), open) != noTensor {
			return mayHoldTensors
		}
	case reflect.Struct:
		for field := range t.Fields() {
			if classify(field.Type, open) != noTensor {
				return mayHoldTensors
			}
		}
	default:
	}
	return noTensor
}
