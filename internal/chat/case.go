package chat

import (
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

// caseMappings are methods of Python's str. Unlike package strings, they can change the length: ß is SS.
var caseMappings = map[string]func(string) string{"upper": upper, "lower": lower, "capitalize": capitalize, "title": title}

// recase applies a case mapping, which is slow for its length.
func (r *renderer) recase(s string, mapping func(string) string) value {
	r.spend(2 * len(s))
	return r.mapped(s, mapping)
}

func upper(s string) string { return cases.Upper(language.Und).String(s) }

func lower(s string) string { return cases.Lower(language.Und).String(s) }

func capitalize(s string) string {
	_, size := utf8.DecodeRuneInString(s)
	first := s[:size]
	// The first letter stays in view, because it decides whether a sigma after it is final.
	return cases.Title(language.Und).String(first) + lower(s)[len(lower(first)):]
}

// title capitalizes each run of cased letters.
func title(s string) string {
	uncased := func(c rune) bool {
		return !unicode.In(c, unicode.Lu, unicode.Ll, unicode.Lt, unicode.Other_Lowercase, unicode.Other_Uppercase)
	}
	var b strings.Builder
	for word := range strings.FieldsFuncSeq(s, uncased) {
		before, after, _ := strings.Cut(s, word)
		b.WriteString(before)
		b.WriteString(capitalize(word))
		s = after
	}
	return b.String() + s
}

var titleWord = regexp.MustCompile(`[^-({\[<\s\pZ\v\x1c-\x1f\x85]+`)

// titleFilter is Jinja's filter, whose words end only at spaces, hyphens and opening brackets.
func titleFilter(s string) string {
	return titleWord.ReplaceAllStringFunc(s, func(word string) string {
		_, size := utf8.DecodeRuneInString(word)
		return upper(word[:size]) + lower(word[size:])
	})
}
