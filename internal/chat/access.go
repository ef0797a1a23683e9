package chat

import (
	"slices"
	"strconv"
	"strings"

	"github.com/ardanlabs/jinja"
)

// methods are the public attributes of Python's types. They matter even where they are not implemented:
// schema.items is the method whether or not the dict has that key, and so is a missing schema['items'].
var methods = map[kind][]string{
	dictKind:  {"copy", "fromkeys", "get", "items", "keys", "values"},
	listKind:  {"copy", "count", "index"},
	tupleKind: {"count", "index"},
	stringKind: strings.Fields(`capitalize casefold center count encode endswith expandtabs find format format_map index
		isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace istitle isupper join
		ljust lower lstrip maketrans partition removeprefix removesuffix replace rfind rindex rjust rpartition rsplit
		rstrip split splitlines startswith strip swapcase title translate upper zfill`),
}

// hiddenMethods change a dict, so Jinja's sandbox makes them undefined.
var hiddenMethods = []string{"clear", "pop", "popitem", "setdefault", "update"}

// attribute is v.name, which tries Python's attributes before the keys.
func (r *renderer) attribute(v value, name string) value {
	switch k := r.kind(v); {
	case k == undefinedKind:
		fail("it reads %q of an undefined value: check that the messages have the fields that the template reads", name)
	case slices.Contains(methods[k], name):
		return function("the method "+name, func(a arguments) value { return r.method(v, name, a) })
	case k == dictKind && !slices.Contains(hiddenMethods, name):
		return v.AsDict().Data[name]
	case k == namespaceKind && !strings.HasPrefix(name, "_"):
		return open(v).AsDict().Data[name]
	case k == markupKind || k == rangeKind || k == viewKind,
		isNumber(v) && slices.Contains([]string{"real", "imag", "numerator", "denominator", "is_integer", "hex"}, name):
		refuse("the attribute %q of a value of type %s", name, k)
	}
	return jinja.Undefined()
}

func (r *renderer) lookUp(dict, key value) (value, bool) {
	key = r.plain(key)
	if !key.IsString() {
		return jinja.Undefined(), false
	}
	r.read(key.AsString())
	return dict.AsDict().Get(key.AsString())
}

// subscript is v[key], which tries the keys before Python's attributes.
func (r *renderer) subscript(v, key value) value {
	if v.IsDict() {
		if item, found := r.lookUp(v, key); found {
			return item
		}
	}
	switch key = r.plain(key); {
	case key.IsString() || v.IsUndefined():
		return r.attribute(v, r.str(key))
	case r.is(v, markupKind):
		refuse("indexing the result of the filter safe")
	case isInteger(key) && r.is(v, stringKind, listKind, tupleKind, rangeKind):
		i, length := r.integer(key), r.length(v)
		if i < 0 {
			i += length
		}
		switch {
		case i < 0 || i >= length:
		case v.IsList():
			return v.AsList().Get(i)
		default:
			return r.characters(v.AsString(), i, i+1)
		}
	}
	return jinja.Undefined()
}

// path follows a filter's attribute argument, such as "function.name". None leads to v itself.
func (r *renderer) path(v, attribute value) value {
	if !given(attribute) {
		return v
	}
	if !attribute.IsString() {
		return r.subscript(v, attribute)
	}
	r.read(attribute.AsString())
	for part := range strings.SplitSeq(attribute.AsString(), ".") {
		key := jinja.NewString(part)
		if index, err := strconv.ParseUint(part, 10, 63); err == nil {
			key = newInt(int(index))
		}
		v = r.subscript(v, key)
	}
	return v
}

func (r *renderer) slice(v, from, to, by value) value {
	if r.is(v, markupKind) {
		refuse("slicing the result of the filter safe")
	}
	if !r.is(v, stringKind, listKind, tupleKind, rangeKind) {
		fail("it slices a value of type %s", r.kind(v))
	}
	length, step := r.length(v), 1
	if !by.IsNone() {
		step = min(max(r.integer(by), -length-1), length+1)
	}
	if step == 0 {
		fail("a slice's step is zero")
	}
	first, last := 0, length
	if step < 0 {
		first, last = length-1, -1
	}
	bound := func(v value, otherwise int) int {
		if v.IsNone() {
			return otherwise
		}
		i := r.integer(v)
		if i < 0 {
			i += length
		}
		return min(max(i, min(first, last)), max(first, last))
	}
	start, stop := bound(from, first), bound(to, last)
	if step == 1 && v.IsString() {
		return r.characters(v.AsString(), start, max(start, stop))
	}

	items := r.items(v)
	var chosen []value
	for i := start; (step > 0 && i < stop) || (step < 0 && i > stop); i += step {
		chosen = append(chosen, items[i])
	}
	if v.IsString() {
		return r.join("", chosen, r.string)
	}
	return r.sequence(r.kind(v), chosen...)
}

// characters is s[start:end], counted in code points.
func (r *renderer) characters(s string, start, end int) value {
	from := byteOffset(s, start)
	return r.substring(s, from, from+byteOffset(s[from:], end-start))
}

func byteOffset(s string, characters int) int {
	for at := range s {
		if characters == 0 {
			return at
		}
		characters--
	}
	return len(s)
}
