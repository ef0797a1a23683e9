package tree

import "reflect"

// A Walker reads a value's parts, in no fixed order, and goes through each [Place] once.
type Walker struct {
	// Visit sees each part, and returns whether to go into it.
	Visit func(reflect.Value) bool
	// Ignore, if set, leaves out some struct fields.
	Ignore func(reflect.StructField) bool

	seen map[Place]bool
}

// Walk visits v and its parts.
func (w *Walker) Walk(v reflect.Value) {
	if !v.IsValid() || !w.Visit(v) || !w.enter(v) {
		return
	}
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		w.Walk(v.Elem())
	case reflect.Struct:
		for i := range v.NumField() {
			if w.Ignore == nil || !w.Ignore(v.Type().Field(i)) {
				w.Walk(v.Field(i))
			}
		}
	case reflect.Map:
		for entry := v.MapRange(); entry.Next(); {
			w.Walk(entry.Value())
		}
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			w.Walk(v.Index(i))
		}
	default:
	}
}

func (w *Walker) enter(v reflect.Value) bool {
	at, refers := PlaceOf(v)
	if !refers {
		return true
	}
	if w.seen[at] {
		return false
	}
	if w.seen == nil {
		w.seen = map[Place]bool{}
	}
	w.seen[at] = true
	return true
}
