package checkpoint

import (
	"bytes"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"reflect"

	"github.com/gallop-ml/gallop/torch"
)

// Value saves what a pointer points to, as JSON. Loading refuses a field that the type lacks, and
// leaves alone what JSON does not hold: unexported fields, those tagged "-", and secrets. A float by
// itself may be infinite or NaN, but not one inside another value.
//
// JSON holds no tensor and no [Stateful], so a value that has one is refused: make that a part of its own.
func Value[T any](pointer *T) Stateful { return value[T]{pointer} }

type value[T any] struct{ pointer *T }

var (
	errNilValue = errors.New("checkpoint.Value was given a nil pointer")
	errNotJSON  = errors.New("JSON cannot hold its present value")
	nonFinite   = map[string]float64{`"NaN"`: math.NaN(), `"Infinity"`: math.Inf(1), `"-Infinity"`: math.Inf(-1)}
)

func (v value[T]) State() (torch.State, error) {
	if v.pointer == nil {
		return torch.State{}, errNilValue
	}
	held := reflect.ValueOf(v.pointer).Elem()
	if err := checkPlain(held); err != nil {
		return torch.State{}, err
	}
	if t := held.Type(); hasOnlyHiddenFields(t) && !encodesItself(t) {
		return torch.State{}, fmt.Errorf("a %v has no exported field, so nothing of it would be saved", t)
	}
	if held.CanFloat() {
		for text, number := range nonFinite {
			if number == held.Float() || math.IsNaN(number) && math.IsNaN(held.Float()) {
				return torch.State{Values: []byte(text)}, nil
			}
		}
	}
	text, err := json.Marshal(v.pointer)
	if _, ok := errors.AsType[*json.UnsupportedValueError](err); ok {
		err = fmt.Errorf("%w: %w", errNotJSON, err)
	}
	return torch.State{Values: text}, err
}

func (v value[T]) LoadState(state torch.State) error {
	if v.pointer == nil {
		return errNilValue
	}
	held := reflect.ValueOf(v.pointer).Elem()
	if number, ok := nonFinite[string(state.Values)]; ok && held.CanFloat() {
		held.SetFloat(number)
		return nil
	}
	var loaded T
	decoder := json.NewDecoder(bytes.NewReader(state.Values))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&loaded); err != nil {
		return fmt.Errorf("reading a %T: %w", loaded, err)
	}
	overlay(held, reflect.ValueOf(&loaded).Elem())
	return nil
}

// snapshot does without JSON, which may not be able to hold what a program starts with.
func (v value[T]) snapshot() (restore func() error, err error) {
	if v.pointer == nil {
		return nil, errNilValue
	}
	if err := checkPlain(reflect.ValueOf(v.pointer).Elem()); err != nil {
		return nil, err
	}
	old := *v.pointer
	return func() error {
		*v.pointer = old
		return nil
	}, nil
}

// overlay sets those parts of held that JSON carries. It writes through none of held's pointers or
// maps, so a shallow copy of held stays as it was.
func overlay(held, loaded reflect.Value) {
	switch t := held.Type(); {
	case encodesItself(t):
		if t.Kind() == reflect.String && encodeAlike(held, loaded) { // a secret, saved as a placeholder
			return
		}
	case t.Kind() == reflect.Struct:
		for i := range t.NumField() {
			f := t.Field(i)
			if f.Tag.Get("json") != "-" && (f.IsExported() || f.Anonymous && f.Type.Kind() == reflect.Struct && !encodesItself(f.Type)) {
				overlay(held.Field(i), loaded.Field(i))
			}
		}
		return
	case t.Kind() == reflect.Pointer && !held.IsNil() && !loaded.IsNil():
		loaded.Elem().Set(overlaid(held.Elem(), loaded.Elem()))
	case t.Kind() == reflect.Map:
		for _, key := range loaded.MapKeys() {
			if old := held.MapIndex(key); old.IsValid() {
				loaded.SetMapIndex(key, overlaid(old, loaded.MapIndex(key)))
			}
		}
	}
	held.Set(loaded)
}

func overlaid(old, loaded reflect.Value) reflect.Value {
	result := reflect.New(old.Type()).Elem()
	result.Set(old)
	overlay(result, loaded)
	return result
}

func encodesItself(t reflect.Type) bool {
	t = reflect.PointerTo(t)
	return t.Implements(reflect.TypeFor[json.Marshaler]()) || t.Implements(reflect.TypeFor[encoding.TextMarshaler]())
}

func encodeAlike(a, b reflect.Value) bool {
	first, errA := json.Marshal(a.Interface())
	second, errB := json.Marshal(b.Interface())
	return errA == nil && errB == nil && bytes.Equal(first, second)
}
