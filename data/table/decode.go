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
	"time"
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
func (s *shape) decode(v value, target reflect.Value) error {
	kind := s.typ.Kind()
	switch {
	case v.isNull() && !s.takesNull():
		return fmt.Errorf("is null, but a value is required: mend the row, or make the field a pointer or omitempty")
	case s.custom:
		return s.decodeCustom(v, target)
	case v.isNull():
		return nil
	case kind == reflect.Pointer:
		target.Set(reflect.New(s.element.typ))
		return s.element.decode(v, target.Elem())
	case kind == reflect.Interface:
		return decodeAny(v, target)
	case kind == reflect.Struct && v.isObject():
		return s.decodeStruct(v, target)
	case kind == reflect.Map && v.isObject():
		return s.decodeMap(v, target)
	case (kind == reflect.Slice || kind == reflect.Array) && v.isList():
		return s.decodeList(v, target)
	case kind == reflect.String && v.isText():
		target.SetString(strings.Clone(v.text())) // or a short field would keep its whole line
		return checkUnicode(string(v))
	case s.isBytes() && v.isText():
		decoded, err := base64.StdEncoding.DecodeString(v.text())
		if err != nil {
			return fmt.Errorf("is %s, but bytes must be binary or base64: use a string", v.describe())
		}
		target.SetBytes(decoded)
		return nil
	case kind == reflect.Bool && v.isBool():
		target.SetBool(v == "true")
		return nil
	case v.isNumber() && setNumber(v, target):
		return nil
	}
	return fmt.Errorf("is %s, which does not fit %s", v.describe(), s.describe())
}

func (s *shape) isBytes() bool {
	return !s.custom && s.typ.Kind() == reflect.Slice && s.typ.Elem().Kind() == reflect.Uint8
}

func (s *shape) decodeCustom(v value, target reflect.Value) error {
	if err := checkUnicode(string(v)); err != nil {
		return err
	}
	if moment, ok := target.Addr().Interface().(*time.Time); ok && v.isText() {
		return decodeTime(v, moment)
	}
	var err error
	if decoder, ok := target.Addr().Interface().(json.Unmarshaler); ok {
		err = decoder.UnmarshalJSON([]byte(v))
	} else {
		err = json.Unmarshal([]byte(v), target.Addr().Interface())
	}
	if err != nil {
		return fmt.Errorf("does not fit a %v: %w", s.typ, err)
	}
	return nil
}

// decodeTime takes RFC 3339, also with the space of Python's str and the offsets of strftime and SQL.
func decodeTime(v value, target *time.Time) (err error) {
	text := strings.Replace(v.text(), " ", "T", 1)
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05Z07"} {
		if *target, err = time.Parse(layout, text); err == nil {
			return nil
		}
	}
	return fmt.Errorf("does not fit a time.Time: it is %s, and needs a date, a time and a zone, as in 2024-03-10T15:04:05Z: or use a string", v.describe())
}

func (s *shape) decodeStruct(object value, target reflect.Value) error {
	names, values := make([]string, 0, 8), make([]value, 0, 8)
	for key, member := range object.members() {
		names = append(names, key.text())
		values = append(values, member)
	}
	for i := range s.fields {
		f := &s.fields[i]
		at, err := f.find(names)
		if err != nil {
			return err
		}
		if at < 0 || f.optional && values[at].isNull() {
			continue
		}
		if err := f.shape.decode(values[at], target.FieldByIndex(f.index)); err != nil {
			return inField(names[at], err)
		}
	}
	return nil
}

func (s *shape) decodeMap(object value, target reflect.Value) error {
	target.Set(reflect.MakeMap(s.typ))
	for key, v := range object.members() {
		element := reflect.New(s.element.typ).Elem()
		if err := cmp.Or(checkUnicode(string(key)), s.element.decode(v, element)); err != nil {
			return inField(key.text(), err)
		}
		target.SetMapIndex(reflect.ValueOf(strings.Clone(key.text())).Convert(s.typ.Key()), element)
	}
	return nil
}

func (s *shape) decodeList(list value, target reflect.Value) error {
	grows := s.typ.Kind() == reflect.Slice
	if grows {
		target.Set(reflect.MakeSlice(s.typ, 0, 0))
	}
	count := 0
	for item := range list.items() {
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

func decodeAny(v value, target reflect.Value) error {
	var typ reflect.Type
	switch {
	case v.isObject():
		typ = reflect.TypeFor[map[string]any]()
	case v.isList():
		typ = reflect.TypeFor[[]any]()
	case v.isBool():
		typ = reflect.TypeFor[bool]()
	case v.isText():
		typ = reflect.TypeFor[string]()
	case strings.ContainsAny(string(v), ".eEIN"):
		typ = reflect.TypeFor[float64]()
	default:
		typ = reflect.TypeFor[int64]()
		if _, err := strconv.ParseInt(string(v), 10, 64); err != nil {
			typ = numberType
		}
	}
	decoded := reflect.New(typ).Elem()
	err := anyShapes[typ].decode(v, decoded)
	target.Set(decoded)
	return err
}

var numberType = reflect.TypeFor[json.Number]()

// setNumber reports whether the number fits.
func setNumber(v value, target reflect.Value) bool {
	digits := string(v)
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
	if strings.ContainsAny(digits, ".eE") {
		if number, err := strconv.ParseFloat(digits, 64); err == nil && number == math.Trunc(number) && math.Abs(number) < 1<<53 {
			digits = strconv.FormatInt(int64(number), 10)
		}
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

func (v value) describe() string {
	switch {
	case v.isObject():
		return "an object"
	case v.isList():
		return "a list"
	case v.isText():
		return fmt.Sprintf("the text %.40q", v.text())
	}
	return fmt.Sprintf("%.40s", v)
}

func (s *shape) describe() string {
	switch s.typ.Kind() {
	case reflect.Struct, reflect.Map, reflect.Slice, reflect.Array:
		return "a Go " + s.typ.Kind().String()
	}
	return "a Go " + s.typ.String()
}
