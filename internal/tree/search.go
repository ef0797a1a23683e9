package tree

import (
	"reflect"
	"sync"
)

// Presence is what a type says about finding a target in its values.
type Presence uint8

// A struct has the greatest Presence among its fields.
const (
	Absent   Presence = iota
	Possible          // behind an interface, so only a value can tell
	Declared          // the type has a place for one
)

// A Search looks for values of some types. It remembers what it has learnt of each type, so that a
// walk passes over a []float32 or a configuration at no cost.
type Search struct {
	// Target returns true for a type that the search does not look into, with what that type counts as.
	Target func(reflect.Type) (Presence, bool)
	// Ignore, if set, leaves out some struct fields.
	Ignore func(reflect.StructField) bool

	known sync.Map // reflect.Type to Presence
}

// In says whether values of a type can hold a target.
func (s *Search) In(t reflect.Type) Presence {
	if known, ok := s.known.Load(t); ok {
		return known.(Presence)
	}
	found := s.classify(t, map[reflect.Type]bool{})
	s.known.Store(t, found)
	return found
}

// classify caches nothing: inside a recursive type, its answers hold only for the outermost call.
func (s *Search) classify(t reflect.Type, seen map[reflect.Type]bool) Presence {
	if found, ok := s.Target(t); ok {
		return found
	}
	if seen[t] {
		return Absent
	}
	seen[t] = true
	found := Absent
	switch t.Kind() {
	case reflect.Interface:
		found = Possible
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		found = s.classify(t.Elem(), seen)
	case reflect.Struct:
		for field := range t.Fields() {
			if s.Ignore == nil || !s.Ignore(field) {
				found = max(found, s.classify(field.Type, seen))
			}
		}
	default:
	}
	return found
}
