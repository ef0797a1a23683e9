package pattern

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/chars"
)

// Go's syntax has no lookahead, so one passes through its parser as a group with one of these names.
const (
	followedBy    = "followedBy"
	notFollowedBy = "notFollowedBy"
)

// translate rewrites Oniguruma's syntax as Go's, with each class spelled out. It lets through only what
// means the same in both.
func translate(source string) (string, error) {
	lexeme := regexp.MustCompile(`(?s)\\[pP]\{\w+\}|\\.|\(\?i:[A-Za-z'|]+\)|\(\?.|\[\^?\]?|\{,|\}[?+]|&&|.`)
	var out strings.Builder
	inClass := false
	previous := ""
	for _, s := range lexeme.FindAllString(source, -1) {
		translated, ok := s, true
		switch {
		case inClass && (s == "-" && class(previous) != nil || previous == "-" && class(s) != nil):
			s, ok = previous+s, false // once spelled out, it could pass for a range
		case s[0] == '\\':
			translated, ok = escape(s, inClass)
		case inClass:
			ok = s != "[" && utf8.RuneCountInString(s) == 1
			inClass = s != "]"
		case s[0] == '[':
			ok = !strings.HasSuffix(s, "]")
			inClass = true
		case s == "(?=":
			translated = "(?P<" + followedBy + ">"
		case s == "(?!":
			translated = "(?P<" + notFollowedBy + ">"
		case strings.HasPrefix(s, "(?i:"):
			// Oniguruma would match these with a ligature or ß too.
			ok = !slices.ContainsFunc([]string{"ss", "st", "ff", "fi", "fl"}, func(pair string) bool {
				return strings.Contains(strings.ToLower(s), pair)
			})
		case strings.HasPrefix(s, "(?"):
			ok = s == "(?:"
		default:
			ok = !slices.Contains([]string{"{,", "}?", "}+", "^", "$"}, s)
		}
		if !ok {
			return "", fmt.Errorf("it has %s", s)
		}
		out.WriteString(translated)
		previous = s
	}
	return out.String(), nil
}

func escape(s string, inClass bool) (translated string, ok bool) {
	const same = "rntfv !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~"
	if len(s) == 2 && strings.ContainsRune(same, rune(s[1])) {
		return s, true
	}
	ranges := class(s)
	var out strings.Builder
	for bounds := range slices.Chunk(ranges, 2) {
		fmt.Fprintf(&out, `\x{%x}-\x{%x}`, bounds[0], bounds[1])
	}
	if inClass {
		return out.String(), ranges != nil
	}
	return "[" + out.String() + "]", ranges != nil
}

// class returns the characters of an escape such as \s or \p{L}, and nil for anything else.
func class(s string) (ranges chars.Ranges) {
	switch lower := strings.ToLower(s); {
	case lower == `\s`:
		ranges = chars.Space()
	case lower == `\d`:
		ranges = chars.Category("Nd")
	case strings.HasPrefix(lower, `\p{`):
		ranges = chars.Category(s[3 : len(s)-1])
	}
	if ranges != nil && s[1] < 'a' {
		return ranges.Complement()
	}
	return ranges
}
