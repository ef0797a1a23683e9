package table

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// columnError is a fault in one value of a row. Its path grows as it is returned.
type columnError struct {
	path string
	err  error
}

func (e *columnError) Error() string {
	if e.path == "" {
		return "the row " + e.err.Error()
	}
	return fmt.Sprintf("column %q %v", strings.TrimPrefix(e.path, "."), e.err)
}

func (e *columnError) Unwrap() error { return e.err }

func inField(name string, err error) error { return within("."+name, err) }

func inItem(index int, err error) error { return within(fmt.Sprintf("[%d]", index), err) }

func within(step string, err error) error {
	if inner, ok := err.(*columnError); ok { //nolint:errorlint // one that a user's type has wrapped keeps its own path
		return &columnError{step + inner.path, inner.err}
	}
	return &columnError{step, err}
}

// decode fills target, which is zero. Both formats come here as JSON, so they cannot differ in their rules.
func (s *shape) decode(value gjson.Result, target reflect.Value) error {
	kind := s.typ.Kind()
	switch {
	case value.Type == gjson.Null && !s.takesNull():
		return fmt.Errorf("is null, but a value is required: mend the row, or make the field a pointer or omitempty")
	case s.custom:
		return s.decodeCustom(value, target)
	case value.Type == gjson.Null:
		return nil
	case kind == reflect.Pointer:
		target.Set(reflect.New(s.element.typ))
		return s.element.decode(value, target.Elem())
	case kind == reflect.Interface:
		return decodeAny(value, target)
	case kind == reflect.Struct && value.IsObject():
		return s.decodeStruct(value, target)
	case kind == reflect.Map && value.IsObject():
		return s.decodeMap(value, target)
	case (kind == reflect.Slice || kind == reflect.Array) && value.IsArray():
		return s.decodeList(value, target)
	case kind == reflect.String && value.Type == gjson.String:
		target.SetString(strings.Clone(value.Str)) // or a short field would keep its whole line
		return checkUnicode(value.Raw)
	case s.isBytes() && value.Type == gjson.String:
		decoded, err := base64.StdEncoding.DecodeString(value.Str)
		if err != nil {
			return fmt.Errorf("is %s, but bytes must be binary or base64: use a string", describe(value))
		}
		target.SetBytes(decoded)
		return nil
	case kind == reflect.Bool && value.IsBool():
		target.SetBool(value.Bool())
		return nil
	case value.Type == gjson.Number && setNumber(value, target):
		return nil
	}
	return fmt.Errorf("is %s, which does not fit %s", describe(value), s.describe())
}

func (s *shape) isBytes() bool {
	return !s.custom && s.typ.Kind() == reflect.Slice && s.typ.Elem().Kind() == reflect.Uint8
}

func (s *shape) decodeCustom(value gjson.Result, target reflect.Value) error {
	if err := checkUnicode(value.Raw); err != nil {
		return err
	}
	var err error
	if decoder, ok := target.Addr().Interface().(json.Unmarshaler); ok {
		err = decoder.UnmarshalJSON([]byte(value.Raw))
	} else {
		err = json.Unmarshal([]byte(value.Raw), target.Addr().Interface())
	}
	if err != nil {
		return fmt.Errorf("does not fit a %v: %w", s.typ, err)
	}
	return nil
}

func (s *shape) decodeStruct(object gjson.Result, target reflect.Value) error {
	names, values := make([]string, 0, 8), make([]gjson.Result, 0, 8)
	object.ForEach(func(key, value gjson.Result) bool {
		names = append(names, key.Str)
		values = append(values, value)
		return true
	})
	for i := range s.fields {
		f := &s.fields[i]
		at, err := f.find(names)
		if err != nil {
			return err
		}
		if at < 0 || f.optional && values[at].Type == gjson.Null {
			continue
		}
		if err := f.shape.decode(values[at], target.FieldByIndex(f.index)); err != nil {
			return inField(names[at], err)
		}
	}
	return nil
}

func (s *shape) decodeMap(object gjson.Result, target reflect.Value) error {
	target.Set(reflect.MakeMap(s.typ))
	for key, value := range object.ForEach {
		element := reflect.New(s.element.typ).Elem()
		if err := cmp.Or(checkUnicode(key.Raw), s.element.decode(value, element)); err != nil {
			return inField(key.Str, err)
		}
		target.SetMapIndex(reflect.ValueOf(strings.Clone(key.Str)).Convert(s.typ.Key()), element)
	}
	return nil
}

func (s *shape) decodeList(list gjson.Result, target reflect.Value) error {
	grows := s.typ.Kind() == reflect.Slice
	if grows {
		target.Set(reflect.MakeSlice(s.typ, 0, 0))
	}
	count := 0
	for _, item := range list.ForEach {
		if grows {
			target.Grow(1)
			target.SetLen(count + 1)
		}
		if count < target.Len() {
			if err := s.element.decode(item, target.Index(count)); err != nil {
				return inItem(count, err)
			}
		}
		count++
	}
	if count != target.Len() {
		return fmt.Errorf("has %d items, which do not fit a %v", count, s.typ)
	}
	return nil
}

var anyShapes = func() shapes {
	known := shapes{}
	for _, example := range []any{map[string]any{}, []any{}, "", false, int64(0), 0.0, json.Number("")} {
		_, _ = known.of(reflect.TypeOf(example)) // these all have a shape
	}
	return known
}()

func decodeAny(value gjson.Result, target reflect.Value) error {
	var typ reflect.Type
	switch {
	case value.IsObject():
		typ = reflect.TypeFor[map[string]any]()
	case value.IsArray():
		typ = reflect.TypeFor[[]any]()
	case value.IsBool():
		typ = reflect.TypeFor[bool]()
	case value.Type == gjson.String:
		typ = reflect.TypeFor[string]()
	case strings.ContainsAny(value.Raw, ".eEIN"):
		typ = reflect.TypeFor[float64]()
	default:
		typ = reflect.TypeFor[int64]()
		if _, err := strconv.ParseInt(value.Raw, 10, 64); err != nil {
			typ = numberType
		}
	}
	decoded := reflect.New(typ).Elem()
	err := anyShapes[typ].decode(value, decoded)
	target.Set(decoded)
	return err
}

var numberType = reflect.TypeFor[json.Number]()

// setNumber reports whether the number fits.
func setNumber(value gjson.Result, target reflect.Value) bool {
	digits := value.Raw
	if target.Type() == numberType {
		target.SetString(strings.Clone(digits))
		return true
	}
	if target.CanFloat() {
		number, err := strconv.ParseFloat(digits, 64)
		target.SetFloat(number)
		return err == nil && !target.OverflowFloat(number)
	}
	// pandas writes a column of whole numbers as floats once it has a gap.
	if strings.ContainsAny(digits, ".eE") && value.Num == math.Trunc(value.Num) && math.Abs(value.Num) < 1<<53 {
		digits = strconv.FormatInt(int64(value.Num), 10)
	}
	switch {
	case target.CanInt():
		number, err := strconv.ParseInt(digits, 10, target.Type().Bits())
		target.SetInt(number)
		return err == nil
	case target.CanUint():
		number, err := strconv.ParseUint(digits, 10, target.Type().Bits())
		target.SetUint(number)
		return err == nil
	}
	return false
}

func describe(value gjson.Result) string {
	switch {
	case value.IsObject():
		return "an object"
	case value.IsArray():
		return "a list"
	case value.Type == gjson.String:
		return fmt.Sprintf("the text %.40q", value.Str)
	}
	return fmt.Sprintf("%.40s", value.Raw)
}

func (s *shape) describe() string {
	switch s.typ.Kind() {
	case reflect.Struct, reflect.Map, reflect.Slice, reflect.Array:
		return "a Go " + s.typ.Kind().String()
	}
	return "a Go " + s.typ.String()
}
