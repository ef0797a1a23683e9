package chat

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
)

func (r *renderer) method(v value, name string, a arguments) value {
	switch {
	case v.IsString():
		r.read(v.AsString())
		return r.stringMethod(v.AsString(), name, a)
	case v.IsDict() && name == "get":
		args := a.bind(1, "key", "default")
		if item, found := r.lookUp(v, r.hashable(args[0])); found {
			return item
		}
		if a.has(1, "default") {
			return args[1]
		}
		return jinja.None()
	}
	switch name {
	case "copy":
		a.bind(0)
		return v
	case "items":
		a.bind(0)
		return r.sequence(viewKind, r.pairs(v)...)
	case "keys":
		a.bind(0)
		return r.sequence(viewKind, r.items(v)...)
	case "values":
		a.bind(0)
		return r.sequence(viewKind, each(r.items(v), func(key value) value { return r.subscript(v, key) })...)
	}
	refuse("the method %s of a %s", name, r.kind(v))
	return value{}
}

func (r *renderer) stringMethod(s, name string, a arguments) value {
	switch name {
	case "strip", "lstrip", "rstrip":
		return r.strip(s, a.bind(0, "chars")[0], name != "rstrip", name != "lstrip")
	case "split", "rsplit":
		args := a.bind(0, "sep", "maxsplit")
		return r.split(s, args[0], r.limit(args[1]), name == "rsplit")
	case "splitlines":
		a.bind(0)
		return r.sequence(listKind, r.lines(s)...)
	case "startswith":
		return r.hasAffix(s, a.bind(1, "prefix")[0], strings.HasPrefix)
	case "endswith":
		return r.hasAffix(s, a.bind(1, "suffix")[0], strings.HasSuffix)
	case "removeprefix":
		rest := strings.TrimPrefix(s, r.string(a.bind(1, "prefix")[0]))
		return r.substring(s, len(s)-len(rest), len(s))
	case "removesuffix":
		return r.substring(s, 0, len(strings.TrimSuffix(s, r.string(a.bind(1, "suffix")[0]))))
	case "replace":
		args := a.bind(2, "old", "new", "count")
		return r.replace(s, r.string(args[0]), r.string(args[1]), r.limit(args[2]))
	case "join":
		return r.join(s, r.items(a.bind(1, "iterable")[0]), r.string)
	case "count":
		return newInt(strings.Count(s, r.string(a.bind(1, "sub")[0])))
	case "find":
		return characterIndex(s, strings.Index(s, r.string(a.bind(1, "sub")[0])))
	case "rfind":
		return characterIndex(s, strings.LastIndex(s, r.string(a.bind(1, "sub")[0])))
	case "format":
		return r.format(s, a)
	case "upper", "lower", "capitalize", "title":
		a.bind(0)
		return r.recase(s, caseMappings[name])
	}
	refuse("the method %s of a str", name)
	return value{}
}

// limit reads an optional count, which is negative for no limit.
func (r *renderer) limit(v value) int {
	if !given(v) {
		return -1
	}
	return r.integer(v)
}

func characterIndex(s string, at int) value {
	if at < 0 {
		return newInt(-1)
	}
	return newInt(utf8.RuneCountInString(s[:at]))
}

func (r *renderer) hasAffix(s string, affixes value, has func(s, affix string) bool) value {
	if !r.is(affixes, tupleKind) {
		return jinja.NewBool(has(s, r.string(affixes)))
	}
	return jinja.NewBool(slices.ContainsFunc(r.items(affixes), func(affix value) bool {
		r.read(r.string(affix))
		return has(s, r.string(affix))
	}))
}

func (r *renderer) strip(s string, chars value, left, right bool) value {
	strips := isSpace
	if given(chars) {
		set := r.string(chars)
		strips = func(c rune) bool {
			r.read(set)
			return strings.ContainsRune(set, c)
		}
	}
	start, end := 0, len(s)
	if right {
		end = len(strings.TrimRightFunc(s, strips))
	}
	if left {
		start = end - len(strings.TrimLeftFunc(s[:end], strips))
	}
	return r.substring(s, start, end)
}

// split cuts s at a separator, or at runs of whitespace if there is none, at most limit times.
func (r *renderer) split(s string, separator value, limit int, fromRight bool) value {
	if !given(separator) {
		if fromRight {
			refuse("rsplit without a separator")
		}
		return r.sequence(listKind, r.words(s, limit)...)
	}
	sep := r.string(separator)
	if sep == "" {
		fail("it splits a string at an empty separator")
	}
	var parts []value
	start, end := 0, len(s)
	for ; limit != 0; limit-- {
		r.spend(4)
		if !fromRight {
			at := strings.Index(s[start:], sep)
			if at < 0 {
				break
			}
			parts = append(parts, r.substring(s, start, start+at))
			start += at + len(sep)
			continue
		}
		at := strings.LastIndex(s[:end], sep)
		if at < 0 {
			break
		}
		parts = append(parts, r.substring(s, at+len(sep), end))
		end = at
	}
	parts = append(parts, r.substring(s, start, end))
	if fromRight {
		slices.Reverse(parts)
	}
	return r.sequence(listKind, parts...)
}

func (r *renderer) words(s string, limit int) (words []value) {
	for start := 0; ; limit-- {
		r.spend(4)
		start = len(s) - len(strings.TrimLeftFunc(s[start:], isSpace))
		if start == len(s) {
			return words
		}
		length := strings.IndexFunc(s[start:], isSpace)
		if length < 0 || limit == 0 {
			length = len(s) - start
		}
		words = append(words, r.substring(s, start, start+length))
		start += length
	}
}

// lines is Python's str.splitlines.
func (r *renderer) lines(s string) (lines []value) {
	for start := 0; start < len(s); {
		r.spend(4)
		length := strings.IndexAny(s[start:], "\n\r\v\f\x1c\x1d\x1e\u0085\u2028\u2029")
		if length < 0 {
			return append(lines, r.substring(s, start, len(s)))
		}
		lines = append(lines, r.substring(s, start, start+length))
		start += length
		_, size := utf8.DecodeRuneInString(s[start:])
		if strings.HasPrefix(s[start:], "\r\n") {
			size++
		}
		start += size
	}
	return lines
}

func (r *renderer) replace(s, old, replacement string, limit int) value {
	if old == "" {
		refuse("replacing an empty string")
	}
	return r.join(replacement, r.split(s, jinja.NewString(old), limit, false).AsList().Items, r.string)
}

func (r *renderer) join(separator string, items []value, text func(value) string) value {
	b := builder{r: r}
	for i, item := range items {
		if i > 0 {
			b.add(separator)
		}
		b.add(text(item))
	}
	return b.value()
}

var formatField = regexp.MustCompile(`\{\{|\}\}|\{\w*\}|[{}]`)

// format is str.format, for fields that are empty, an index or a name.
func (r *renderer) format(s string, a arguments) value {
	r.spend(len(s))
	b := builder{r: r}
	at, next := 0, 0
	for _, place := range formatField.FindAllStringIndex(s, -1) {
		b.addPart(s, at, place[0])
		at = place[1]
		field := s[place[0]:at]
		if field == "{{" || field == "}}" {
			b.addPart(s, at-1, at)
			continue
		}
		if len(field) == 1 {
			refuse("the format %.40q", s)
		}
		name := field[1 : len(field)-1]
		if name == "" {
			name = strconv.Itoa(next)
			next++
		}
		switch index, err := strconv.Atoi(name); {
		case err == nil && index < len(a.positional):
			b.add(r.str(a.positional[index]))
		case slices.Contains(a.names(), name):
			b.add(r.str(a.keywords.AsDict().Data[name]))
		default:
			fail("the format %.40q has no argument for %s", s, field)
		}
	}
	b.addPart(s, at, len(s))
	return b.value()
}

func each(items []value, f func(value) value) []value {
	results := make([]value, len(items))
	for i, item := range items {
		results[i] = f(item)
	}
	return results
}
