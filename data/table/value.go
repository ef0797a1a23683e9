package table

import (
	"iter"
	"strings"

	"github.com/tidwall/gjson"
)

// value is one JSON value whose syntax has been checked, with no space around it. It finds its own
// parts, since the libraries' walkers refuse the NaN that Python writes, or pass over it in silence.
type value string

func (v value) isNull() bool   { return v == "null" }
func (v value) isBool() bool   { return v == "true" || v == "false" }
func (v value) isObject() bool { return v[0] == '{' }
func (v value) isList() bool   { return v[0] == '[' }
func (v value) isText() bool   { return v[0] == '"' }
func (v value) isNumber() bool { return strings.IndexByte("-0123456789IN", v[0]) >= 0 }

// text returns a string's content, which may share v's memory.
func (v value) text() string {
	if strings.IndexByte(string(v), '\\') < 0 {
		return string(v[1 : len(v)-1])
	}
	return gjson.Parse(string(v)).Str
}

// items ranges over a list.
func (v value) items() iter.Seq[value] {
	return func(yield func(value) bool) {
		item, rest := cutValue(v[1:])
		for item != "" && yield(item) {
			item, rest = cutValue(rest)
		}
	}
}

// members ranges over an object's keys and values.
func (v value) members() iter.Seq2[value, value] {
	return func(yield func(value, value) bool) {
		for key, rest := cutValue(v[1:]); key != ""; key, rest = cutValue(rest) {
			var member value
			member, rest = cutValue(rest)
			if !yield(key, member) {
				return
			}
		}
	}
}

// cutValue returns the next part of a list or object, or "" at its end.
func cutValue(text value) (first, rest value) {
	for isSeparator(text[0]) {
		text = text[1:]
	}
	depth := 0
	for i := 0; ; i++ {
		switch c := text[i]; {
		case c == '"':
			i = closingQuote(string(text), i)
		case c == '{' || c == '[':
			depth++
		case depth == 0 && (c == '}' || c == ']' || isSeparator(c)):
			return text[:i], text[i:]
		case c == '}' || c == ']':
			depth--
		}
	}
}

func isSeparator(c byte) bool { return c <= ' ' || c == ',' || c == ':' }

func closingQuote(text string, at int) int {
	for {
		at += 1 + strings.IndexByte(text[at+1:], '"')
		if backslashes := at - len(strings.TrimRight(text[:at], `\`)); backslashes%2 == 0 {
			return at
		}
	}
}
