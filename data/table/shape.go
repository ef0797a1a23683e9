package table

import (
	"cmp"
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// shape is what a Go type asks of a value, in either format.
type shape struct {
	typ     reflect.Type
	custom  bool    // the type decodes itself
	element *shape  // of a pointer, slice, array or map
	fields  []field // of a struct
}

type field struct {
	name     string
	index    []int
	optional bool
	shape    *shape
}

var rawType = reflect.TypeFor[json.RawMessage]()

func shapeOfRow(typ reflect.Type) (*shape, error) {
	s, err := shapes{}.of(typ)
	if err != nil {
		return nil, fmt.Errorf("cannot read rows into %v: %w", typ, err)
	}
	if row := s.direct(); !row.takesAnything() && row.typ.Kind() != reflect.Map && row.typ.Kind() != reflect.Struct {
		return nil, fmt.Errorf("cannot read rows into %v: use a struct with a field for each column, or a map", typ)
	}
	return s, nil
}

// shapes lets a type contain itself.
type shapes map[reflect.Type]*shape

func (known shapes) of(typ reflect.Type) (s *shape, err error) {
	if s, ok := known[typ]; ok {
		return s, nil
	}
	s = &shape{typ: typ}
	known[typ] = s
	pointer := reflect.PointerTo(typ)
	s.custom = pointer.Implements(reflect.TypeFor[json.Unmarshaler]()) || pointer.Implements(reflect.TypeFor[encoding.TextUnmarshaler]())
	zero := reflect.Zero(typ)
	switch kind := typ.Kind(); {
	case s.takesAnything():
	case kind == reflect.Bool || kind == reflect.String || zero.CanInt() || zero.CanUint() || zero.CanFloat():
	case kind == reflect.Pointer || kind == reflect.Slice || kind == reflect.Array:
		s.element, err = known.of(typ.Elem())
	case kind == reflect.Map && typ.Key().Kind() == reflect.String:
		s.element, err = known.of(typ.Elem())
	case kind == reflect.Struct:
		s.fields, err = known.fieldsOf(typ, nil)
		if err == nil && len(s.fields) == 0 {
			err = fmt.Errorf("%v has no exported field", typ)
		}
	default:
		err = fmt.Errorf(`no column can fill a %v: change its type, or tag it json:"-"`, typ)
	}
	return s, err
}

// fieldsOf includes those of embedded structs, unless the outer one has the name too.
func (known shapes) fieldsOf(typ reflect.Type, parent []int) ([]field, error) {
	var own, embedded []field
	for f := range typ.Fields() {
		tag := f.Tag.Get("json")
		options := strings.Split(tag, ",")
		index := slices.Concat(parent, f.Index)
		flattened := f.Anonymous && options[0] == ""
		switch {
		case tag == "-":
		case flattened && f.Type.Kind() == reflect.Pointer:
			return nil, fmt.Errorf("field %s is an embedded pointer: embed the struct itself, or give the field a json name", f.Name)
		case flattened && f.Type.Kind() == reflect.Struct:
			inner, err := known.fieldsOf(f.Type, index)
			if err != nil {
				return nil, err
			}
			embedded = append(embedded, inner...)
		case f.IsExported():
			s, err := known.of(f.Type)
			if err != nil {
				return nil, fmt.Errorf("field %s: %w", f.Name, err)
			}
			omitted := slices.Contains(options[1:], "omitempty") || slices.Contains(options[1:], "omitzero")
			own = append(own, field{cmp.Or(options[0], f.Name), index, omitted || f.Type.Kind() == reflect.Pointer, s})
		}
	}
	embedded = slices.DeleteFunc(embedded, func(inner field) bool {
		return slices.ContainsFunc(own, func(outer field) bool { return outer.name == inner.name })
	})
	return append(own, embedded...), nil
}

// direct returns the shape behind any pointers.
func (s *shape) direct() *shape {
	for s.typ.Kind() == reflect.Pointer {
		s = s.element
	}
	return s
}

func (s *shape) takesAnything() bool {
	return s.custom || s.typ.Kind() == reflect.Interface && s.typ.NumMethod() == 0
}

func (s *shape) takesNull() bool {
	kind := s.typ.Kind()
	return s.typ == rawType || kind == reflect.Interface || kind == reflect.Map || kind == reflect.Pointer
}

// find returns the index of the field's column among names, or -1 if it is optional and has none.
// Of equal names the last counts, as in Python.
func (f *field) find(names []string) (int, error) {
	for _, same := range []func(a, b string) bool{equal, strings.EqualFold, equalWithoutUnderscores} {
		found := -1
		for i, name := range names {
			if !same(name, f.name) {
				continue
			}
			if found >= 0 && names[found] != name {
				return -1, inField(f.name, fmt.Errorf("could be %q or %q: choose with a json tag", names[found], name))
			}
			found = i
		}
		if found >= 0 {
			return found, nil
		}
	}
	if f.optional {
		return -1, nil
	}
	return -1, inField(f.name, fmt.Errorf("is missing, and there %s: correct the name, or make the field a pointer or omitempty", listOf(names)))
}

func equal(a, b string) bool { return a == b }

func equalWithoutUnderscores(a, b string) bool {
	return strings.EqualFold(strings.ReplaceAll(a, "_", ""), strings.ReplaceAll(b, "_", ""))
}

func listOf(names []string) string {
	const most = 20
	switch {
	case len(names) == 0:
		return "are no others"
	case len(names) > most:
		return fmt.Sprintf("are %.60q and %d more", names[:most], len(names)-most)
	}
	return fmt.Sprintf("are only %.60q", names)
}
