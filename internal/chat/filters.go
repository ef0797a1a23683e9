package chat

import (
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/ardanlabs/jinja"
)

func (r *renderer) filter(v value, a arguments) value {
	switch a.callee {
	case "default", "d":
		return defaultFilter(v, a)
	case "length", "count":
		a.bind(0)
		return newInt(r.length(v))
	case "tojson":
		return r.toJSON(v, a)
	case "safe":
		a.bind(0)
		return r.markup(r.str(v))
	case "int", "float":
		return r.convert(r.plain(v), a)
	case "replace":
		args := a.bind(2, "old", "new", "count")
		r.read(r.str(v))
		return r.replace(r.str(v), r.str(args[0]), r.str(args[1]), r.limit(args[2]))
	case "string", "trim", "upper", "lower", "capitalize":
		text := r.textFilter(r.str(v), a)
		if r.is(v, markupKind) {
			return r.markup(text.AsString())
		}
		return text
	}
	if r.is(v, markupKind) {
		refuse("the filter %s after the filter safe", a.callee)
	}
	switch a.callee {
	case "title":
		a.bind(0)
		return r.recase(r.str(v), titleFilter)
	case "indent":
		return r.indent(r.string(v), a)
	}
	return r.sequenceFilter(v, a)
}

func defaultFilter(v value, a arguments) value {
	args := a.bind(0, "default_value", "boolean")
	switch {
	case !v.IsUndefined() && (v.IsTruthy() || !args[1].IsTruthy()):
		return v
	case a.has(0, "default_value"):
		return args[0]
	}
	return jinja.NewString("")
}

func (r *renderer) textFilter(s string, a arguments) value {
	if a.callee == "trim" {
		r.read(s)
		return r.strip(s, a.bind(0, "chars")[0], true, true)
	}
	a.bind(0)
	if a.callee == "string" {
		return jinja.NewString(s)
	}
	return r.recase(s, caseMappings[a.callee])
}

// indentation reads an argument that is a string, or a number of spaces.
func (r *renderer) indentation(v value) string {
	if v.IsString() {
		return v.AsString()
	}
	return r.repeat(jinja.NewString(" "), max(r.integer(v), 0)).AsString()
}

func (r *renderer) indent(s string, a arguments) value {
	args := a.bind(0, "width", "first", "blank")
	prefix := "    "
	if a.has(0, "width") {
		prefix = r.indentation(args[0])
	}
	b := builder{r: r}
	for i, line := range r.lines(r.concat(s, "\n").AsString()) {
		if i > 0 {
			b.literal("\n")
		}
		if (i == 0 && args[1].IsTruthy()) || (i > 0 && (line.IsTruthy() || args[2].IsTruthy())) {
			b.add(prefix)
		}
		b.add(line.AsString())
	}
	return b.value()
}

var (
	decimal = regexp.MustCompile(`^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$`)
	// Python also reads underscores, other scripts' digits, and the names of what is not finite.
	unusualNumber = regexp.MustCompile(`^[-+]?([\p{Nd}_.eE+-]*\p{Nd}[\p{Nd}_.eE+-]*|(?i:nan|inf|infinity))$`)
)

// convert is the filters int and float.
func (r *renderer) convert(v value, a arguments) value {
	fallback := a.bind(0, "default")[0]
	toInt := a.callee == "int"
	if defined(v, "the value that the filter "+a.callee+" takes").IsString() {
		r.spend(len(v.AsString()))
		switch s := strings.TrimFunc(v.AsString(), isSpace); {
		case decimal.MatchString(s) && toInt && !strings.ContainsAny(s, ".eE"):
			return jinja.NewInt(parseInteger(s))
		case decimal.MatchString(s):
			number, _ := strconv.ParseFloat(s, 64) // out of range it is infinite, as in Python
			v = jinja.NewFloat(number)
		case unusualNumber.MatchString(s):
			refuse("reading the number %.40q", s)
		}
	}
	switch {
	case !isNumber(v) && a.has(0, "default"):
		return fallback
	case !isNumber(v):
		v = newInt(0)
	}
	switch {
	case !toInt:
		return jinja.NewFloat(r.float(v))
	case isInteger(v):
		return newInt(r.integer(v))
	case math.IsNaN(v.AsFloat()) || math.Abs(v.AsFloat()) >= 1<<63:
		refuse("making an integer of %v", v.AsFloat())
	}
	return jinja.NewInt(int64(v.AsFloat()))
}

func (r *renderer) sequenceFilter(v value, a arguments) value {
	switch a.callee {
	case "list":
		a.bind(0)
		return r.sequence(listKind, r.items(v)...)
	case "first", "last":
		a.bind(0)
		return r.end(v, a.callee == "last")
	case "reverse":
		a.bind(0)
		return r.reverse(v)
	case "items":
		a.bind(0)
		return r.generator(func() []value {
			if v.IsUndefined() {
				return nil
			}
			return r.pairs(v)
		})
	case "join":
		args := a.bind(0, "d", "attribute")
		return r.join(r.str(args[0]), r.items(v), func(item value) string { return r.str(r.path(item, args[1])) })
	case "map":
		return r.generator(func() []value { return r.mapFilter(v, a) })
	case "select", "reject", "selectattr", "rejectattr":
		return r.generator(func() []value { return r.selectFilter(v, a) })
	case "sort":
		args := a.bind(0, "reverse", "case_sensitive", "attribute")
		return r.sequence(listKind, r.sorted(r.items(v), r.sortKey(args[2], args[1]), args[0].IsTruthy())...)
	case "dictsort":
		return r.dictSort(v, a)
	case "unique":
		args := a.bind(0, "case_sensitive", "attribute")
		return r.generator(func() []value { return r.unique(r.items(v), r.sortKey(args[1], args[0])) })
	case "min", "max":
		args := a.bind(0, "case_sensitive", "attribute")
		sorted := r.sorted(r.items(v), r.sortKey(args[1], args[0]), a.callee == "max")
		return r.end(jinja.NewList(sorted), false)
	}
	refuse("the filter %s", a.callee)
	return value{}
}

func (r *renderer) end(v value, last bool) value {
	if last && r.is(v, generatorKind) {
		fail("a generator has no last item")
	}
	switch items := r.items(v); {
	case len(items) == 0:
		return jinja.Undefined()
	case last:
		return items[len(items)-1]
	default:
		return items[0]
	}
}

func (r *renderer) reverse(v value) value {
	items := slices.Clone(r.items(v))
	slices.Reverse(items)
	switch r.kind(v) {
	case stringKind:
		return r.join("", items, r.string)
	case generatorKind:
		return r.sequence(listKind, items...)
	}
	return r.generator(func() []value { return items })
}

// truthyItems is what map and select loop over. They take anything false for an empty list.
func (r *renderer) truthyItems(v value) []value {
	if !v.IsTruthy() {
		return nil
	}
	return r.items(v)
}

func (r *renderer) mapFilter(v value, a arguments) []value {
	if len(a.positional) > 0 {
		inner := arguments{r.string(a.positional[0]), a.positional[1:], a.keywords}
		return each(r.truthyItems(v), func(item value) value { return r.filter(item, inner) })
	}
	args := a.bind(1, "attribute", "default")
	if given(args[1]) && strings.Contains(r.str(args[0]), ".") {
		refuse("map with a default and a dotted attribute")
	}
	return each(r.truthyItems(v), func(item value) value {
		item = r.path(item, args[0])
		if item.IsUndefined() && given(args[1]) {
			return args[1]
		}
		return item
	})
}

func (r *renderer) selectFilter(v value, a arguments) []value {
	attribute, rest := jinja.None(), a.positional
	if strings.HasSuffix(a.callee, "attr") {
		if len(rest) == 0 {
			fail("%s needs the name of an attribute", a.callee)
		}
		attribute, rest = rest[0], rest[1:]
	}
	passes := value.IsTruthy
	if len(rest) > 0 {
		passes = func(item value) bool { return r.test(item, arguments{r.string(rest[0]), rest[1:], a.keywords}) }
	}
	var chosen []value
	for _, item := range r.truthyItems(v) {
		if passes(r.path(item, attribute)) == strings.HasPrefix(a.callee, "select") {
			chosen = append(chosen, item)
		}
	}
	return chosen
}

func (r *renderer) sortKey(attribute, caseSensitive value) func(value) value {
	if attribute.IsString() && strings.Contains(attribute.AsString(), ",") {
		refuse("sorting by several attributes")
	}
	return func(item value) value {
		key := r.plain(r.path(item, attribute))
		if key.IsString() && !caseSensitive.IsTruthy() {
			return r.recase(key.AsString(), lower)
		}
		return key
	}
}

func (r *renderer) sorted(items []value, key func(value) value, descending bool) []value {
	keyed := each(items, func(item value) value { return r.sequence(listKind, key(item), item) })
	slices.SortStableFunc(keyed, func(a, b value) int {
		x, y := a.AsList().Get(0), b.AsList().Get(0)
		switch {
		case r.equal(x, y, 0):
			return 0
		case descending:
			return r.order(y, x, 0)
		}
		return r.order(x, y, 0)
	})
	return each(keyed, func(pair value) value { return pair.AsList().Get(1) })
}

func (r *renderer) dictSort(v value, a arguments) value {
	args := a.bind(0, "case_sensitive", "by", "reverse")
	position := 0
	if a.has(1, "by") {
		position = slices.Index([]string{"key", "value"}, r.string(args[1]))
	}
	if position < 0 {
		fail(`dictsort sorts by "key" or "value", and not by %.40q`, r.string(args[1]))
	}
	return r.sequence(listKind, r.sorted(r.pairs(v), r.sortKey(newInt(position), args[0]), args[2].IsTruthy())...)
}

func (r *renderer) unique(items []value, key func(value) value) []value {
	var kept, keys []value
	for _, item := range items {
		if k := r.hashable(key(item)); !r.contains(jinja.NewList(keys), k) {
			kept = append(kept, item)
			keys = append(keys, k)
		}
	}
	return kept
}
