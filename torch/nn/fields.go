package nn

import (
	"reflect"
	"strings"
	"sync"
	"unicode"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	tensorType      = reflect.TypeFor[*torch.Tensor]()
	namedTensorType = reflect.TypeFor[[]torch.NamedTensor]()
	modeType        = reflect.TypeFor[Mode]()
)

// role is what a tensor is to its model. A field passes its role on to all that it holds.
type role uint8

const (
	parameterRole role = iota
	bufferRole
	nonPersistentRole
)

// field is a struct field as its name and tag describe it.
type field struct {
	index    int
	goName   string
	pkg      string // if it is unexported
	key      string // empty if it adds nothing to the path
	role     role
	embedded bool
	hidden   bool
}

var fieldsByType sync.Map // reflect.Type to []field

// fieldsOf leaves out the fields that are tagged "-".
func fieldsOf(t reflect.Type) []field {
	if known, ok := fieldsByType.Load(t); ok {
		return known.([]field)
	}
	var fields []field
	for i := range t.NumField() {
		if f := t.Field(i); f.Tag.Get("nn") != "-" {
			fields = append(fields, parseField(t, f))
		}
	}
	fieldsByType.Store(t, fields)
	return fields
}

func parseField(owner reflect.Type, f reflect.StructField) field {
	tag := strings.Split(f.Tag.Get("nn"), ",")
	target := f.Type
	if target.Kind() == reflect.Pointer {
		target = target.Elem()
	}
	promotes := f.Anonymous && target.Kind() == reflect.Struct && f.Type != tensorType
	parsed := field{
		index:    f.Index[0],
		goName:   f.Name,
		pkg:      f.PkgPath,
		key:      tag[0],
		embedded: promotes && tag[0] == "",
		hidden:   !f.IsExported() && !promotes,
	}
	refuse := func(why string) { native.Fail("nn: the tag `%s` of %s.%s %s", f.Tag, owner, f.Name, why) }
	if tag[0] == "buffer" || tag[0] == "inline" {
		refuse(`gives it a name: put a comma first, as in nn:",` + tag[0] + `"`)
	}
	inline := parsed.embedded || f.Type == namedTensorType && tag[0] == ""
	for _, word := range tag[1:] {
		switch word {
		case "buffer":
			parsed.role = max(parsed.role, bufferRole)
		case "nonpersistent":
			parsed.role = nonPersistentRole
		case "inline":
			if inline = true; tag[0] != "" || f.Type == tensorType {
				refuse("is inline, which suits neither a tensor nor a field with a name")
			}
		default:
			refuse("has an unknown word: use buffer, nonpersistent or inline after the name")
		}
	}
	if parsed.key == "" && !inline {
		parsed.key = snakeCase(f.Name)
	}
	return parsed
}

// snakeCase turns FC1 into fc1, LMHead into lm_head and InProjWeight into in_proj_weight.
func snakeCase(name string) string {
	var key strings.Builder
	runes := []rune(name)
	for i, r := range runes {
		if i > 0 && unicode.IsUpper(r) && runes[i-1] != '_' {
			if unicode.IsLower(runes[i-1]) || i+1 < len(runes) && unicode.IsLower(runes[i+1]) {
				key.WriteByte('_')
			}
		}
		key.WriteRune(unicode.ToLower(r))
	}
	return key.String()
}

// content is what a type says about its values.
type content uint8

const (
	holdsNothing   content = iota
	holdsInterface         // only a value can tell
	holdsState             // tensors or a Mode
)

var contentByType sync.Map // reflect.Type to content

func contentOf(t reflect.Type) content {
	if known, ok := contentByType.Load(t); ok {
		return known.(content)
	}
	found := classify(t, map[reflect.Type]bool{})
	contentByType.Store(t, found)
	return found
}

func classify(t reflect.Type, seen map[reflect.Type]bool) (found content) {
	if t == tensorType.Elem() || t == modeType {
		return holdsState
	}
	if seen[t] {
		return holdsNothing
	}
	seen[t] = true
	switch t.Kind() {
	case reflect.Interface:
		return holdsInterface
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		return classify(t.Elem(), seen)
	case reflect.Struct:
		for _, f := range fieldsOf(t) {
			found = max(found, classify(t.Field(f.index).Type, seen))
		}
	default:
	}
	return found
}

// hidesState reports whether the value of an unexported field holds tensors or a Mode. It goes by
// type where it can, so that a field which is filled later is refused now and not at the first
// checkpoint. It stays out of the unexported fields of other packages than pkg, such as a
// context's, which other goroutines may be changing.
func hidesState(v reflect.Value, pkg string, seen map[place]bool) bool {
	if !v.IsValid() {
		return false
	}
	if found := contentOf(v.Type()); found != holdsInterface {
		return found == holdsState
	}
	if at, ok := placeOf(v); ok {
		if seen[at] {
			return false
		}
		seen[at] = true
	}
	switch v.Kind() {
	case reflect.Interface, reflect.Pointer:
		return hidesState(v.Elem(), pkg, seen)
	case reflect.Struct:
		for _, f := range fieldsOf(v.Type()) {
			if (!f.hidden || f.pkg == pkg) && hidesState(v.Field(f.index), pkg, seen) {
				return true
			}
		}
	default:
		for _, item := range v.Seq2() {
			if hidesState(item, pkg, seen) {
				return true
			}
		}
	}
	return false
}
