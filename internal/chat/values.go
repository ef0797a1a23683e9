package chat

import (
	"slices"
	"strconv"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
)

type value = jinja.Value

// A kind is a value's type in Python.
type kind string

const (
	undefinedKind kind = "undefined"
	noneKind      kind = "none"
	boolKind      kind = "bool"
	intKind       kind = "int"
	floatKind     kind = "float"
	stringKind    kind = "str"
	listKind      kind = "list"
	dictKind      kind = "dict"

	// The library holds these as lists, so that they are false when empty. The renderer knows their kinds.
	tupleKind  kind = "tuple"
	rangeKind  kind = "range"
	viewKind   kind = "dict view"
	markupKind kind = "Markup" // the result of the filter safe: no item, or one string

	// It holds these as callables, which are always true, with the kind for a name.
	functionKind  kind = "function"
	generatorKind kind = "generator"
	namespaceKind kind = "namespace"
)

func (r *renderer) kind(v value) kind {
	switch {
	case v.IsString():
		return stringKind
	case v.IsDict():
		return dictKind
	case v.IsList():
		if special, found := r.kinds[v.AsList()]; found {
			return special
		}
		return listKind
	case v.IsCallable():
		return kind(v.AsCallable().Name)
	case v.IsBool():
		return boolKind
	case v.IsInt():
		return intKind
	case v.IsFloat():
		return floatKind
	case v.IsNone():
		return noneKind
	}
	return undefinedKind
}

func (r *renderer) is(v value, kinds ...kind) bool { return slices.Contains(kinds, r.kind(v)) }

// sequence makes a value of one of the kinds that the library holds as lists.
func (r *renderer) sequence(k kind, items ...value) value {
	r.allocate(1+len(items), valueBytes)
	v := jinja.NewList(items)
	if k != listKind {
		r.kinds[v.AsList()] = k
	}
	return v
}

func (r *renderer) dict(size int) value {
	r.allocate(1+size/4, entryBytes)
	return jinja.NewDict()
}

// object makes a value of one of the kinds that the library holds as callables.
func object(k kind, f func(args []value) value) value {
	return jinja.NewCallable(string(k), func(args []value, _ map[string]value) (value, error) { return f(args), nil })
}

// open calls an object: a function gives its result, a generator its items, and a namespace its dict.
func open(v value, args ...value) value {
	result, err := v.AsCallable().Fn(args, nil)
	if err != nil {
		fail("%v", err)
	}
	return result
}

// generator makes its items at once, but as in Python it fails only if they are used.
func (r *renderer) generator(items func() []value) value {
	var list value
	err := catch(func() { list = r.sequence(listKind, items()...) })
	r.check()
	used := false
	return object(generatorKind, func([]value) value {
		// What Python has left of it depends on how far the first use read.
		if used {
			refuse("using the result of a filter such as select or map twice, without |list,")
		}
		if err != nil {
			fail("%v", err)
		}
		used = true
		return list
	})
}

func (r *renderer) markup(s string) value {
	if s == "" {
		return r.sequence(markupKind)
	}
	return r.sequence(markupKind, jinja.NewString(s))
}

// plain turns Markup into a string, for the operations that treat the two alike.
func (r *renderer) plain(v value) value {
	if v.IsList() && r.is(v, markupKind) {
		return jinja.NewString(r.str(v))
	}
	return v
}

// items returns what a loop over v visits. The caller must not change the slice.
func (r *renderer) items(v value) []value {
	var items []value
	switch v = r.plain(v); {
	case v.IsUndefined():
	case v.IsList():
		items = v.AsList().Items
	case v.IsDict():
		r.allocate(v.AsDict().Len(), valueBytes)
		for _, key := range v.AsDict().Keys {
			items = append(items, jinja.NewString(key))
		}
	case v.IsString():
		s := v.AsString()
		r.allocate(len(s), valueBytes)
		for at, c := range s {
			items = append(items, r.substring(s, at, at+utf8.RuneLen(c)))
		}
	case r.is(v, generatorKind):
		items = open(v).AsList().Items
	default:
		fail("it loops over a value of type %s", r.kind(v))
	}
	r.spend(len(items))
	return items
}

// pairs returns a dict's keys and values as tuples.
func (r *renderer) pairs(v value) []value {
	if !v.IsDict() {
		fail("it needs a dict and has a value of type %s", r.kind(v))
	}
	var pairs []value
	for _, key := range r.items(v) {
		pairs = append(pairs, r.sequence(tupleKind, key, v.AsDict().Data[key.AsString()]))
	}
	return pairs
}

func (r *renderer) length(v value) int {
	switch v = r.plain(v); {
	case v.IsString():
		r.read(v.AsString())
		return utf8.RuneCountInString(v.AsString())
	case v.IsList():
		return v.AsList().Len()
	case v.IsDict():
		return v.AsDict().Len()
	case !v.IsUndefined():
		fail("a value of type %s has no length", r.kind(v))
	}
	return 0
}

// string returns a value that must be a string.
func (r *renderer) string(v value) string {
	v = r.plain(v)
	if !v.IsString() {
		fail("it needs a string and has a value of type %s", r.kind(v))
	}
	return v.AsString()
}

// integer returns a value that must be an int, which in Python a bool is too.
func (r *renderer) integer(v value) int {
	switch {
	case v.IsInt():
		return int(v.AsInt())
	case !v.IsBool():
		fail("it needs an integer and has a value of type %s", r.kind(v))
	case v.AsBool():
		return 1
	}
	return 0
}

func (r *renderer) float(v value) float64 {
	if v.IsFloat() {
		return v.AsFloat()
	}
	return float64(r.integer(v))
}

func isInteger(v value) bool { return v.IsInt() || v.IsBool() }

func isNumber(v value) bool { return v.IsNumber() || v.IsBool() }

func newInt(n int) value { return jinja.NewInt(int64(n)) }

func parseInteger(digits string) int64 {
	n, err := strconv.ParseInt(digits, 10, 64)
	if err != nil {
		fail("the integer %.40s does not fit in 64 bits: write it as a string", digits)
	}
	return n
}

// given reports whether an optional argument has a value other than None.
func given(v value) bool { return !v.IsUndefined() && !v.IsNone() }
