package nn

import (
	"reflect"
	"strings"
	"sync"
	"unicode"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/tree"
	"github.com/gallop-ml/gallop/torch"
)

var (
	tensorType      = reflect.TypeFor[*torch.Tensor]()
	namedTensorType = reflect.TypeFor[[]torch.NamedTensor]()
	namedModuleType = reflect.TypeFor[[]NamedModule]()
	modeType        = reflect.TypeFor[Mode]()
	hooksType       = reflect.TypeFor[Hooks]()
	hookedType      = reflect.TypeFor[hooked]()
	layerType       = reflect.TypeFor[Layer]()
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
		if f := t.Field(i); !isIgnored(f) {
			fields = append(fields, parseField(t, f))
		}
	}
	fieldsByType.Store(t, fields)
	return fields
}

func parseField(owner reflect.Type, f reflect.StructField) field {
	tag := strings.Split(f.Tag.Get("nn"), ",")
	parsed := field{
		index:    f.Index[0],
		goName:   f.Name,
		pkg:      f.PkgPath,
		key:      tag[0],
		embedded: promotes(f) && tag[0] == "",
		hidden:   isHidden(f),
	}
	refuse := func(why string) { native.Fail("nn: the tag `%s` of %s.%s %s", f.Tag, owner, f.Name, why) }
	if tag[0] == "buffer" || tag[0] == "inline" {
		refuse(`gives it a name: put a comma first, as in nn:",` + tag[0] + `"`)
	}
	inline := parsed.embedded || (f.Type == namedTensorType || f.Type == namedModuleType) && tag[0] == ""
	for _, word := range tag[1:] {
		switch word {
		case "buffer":
			parsed.role = max(parsed.role, bufferRole)
		case "nonpersistent":
			parsed.role = nonPersistentRole
		case "inline":
			inline = true
			if tag[0] != "" || f.Type == tensorType {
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

// state looks for what a model must not lose sight of: tensors and modes.
var state = tree.Search{
	Target: func(t reflect.Type) (tree.Presence, bool) {
		if t == hooksType {
			return tree.Possible, true
		}
		return tree.Declared, t == tensorType.Elem() || t == modeType
	},
	Ignore: isIgnored,
}

func isIgnored(f reflect.StructField) bool { return f.Tag.Get("nn") == "-" }

// promotes reports whether a field is an embedded struct, whose own fields count as its owner's.
func promotes(f reflect.StructField) bool {
	target := f.Type
	if target.Kind() == reflect.Pointer {
		target = target.Elem()
	}
	return f.Anonymous && target.Kind() == reflect.Struct && f.Type != tensorType
}

func isHidden(f reflect.StructField) bool { return !f.IsExported() && !promotes(f) }

// holdsState reports whether a value holds tensors or a Mode. It goes by type where it can, so that
// an unexported field which is filled later is refused now and not at the first checkpoint. It stays
// out of the unexported fields of other packages than pkg, such as a context's, which other goroutines
// may be changing.
func holdsState(v reflect.Value, pkg string) (found bool) {
	walker := tree.Walker{
		Visit: func(v reflect.Value) bool {
			presence := state.In(v.Type())
			found = found || presence == tree.Declared
			return !found && presence == tree.Possible
		},
		Ignore: func(f reflect.StructField) bool { return isIgnored(f) || isHidden(f) && f.PkgPath != pkg },
	}
	walker.Walk(v)
	return found
}
