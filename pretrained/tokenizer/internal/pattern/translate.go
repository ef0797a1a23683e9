package pattern

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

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
	for _, s := range lexeme.FindAllString(source, -1) {
		translated, ok := s, true
		switch {
		case s[0] == '\\':
			translated, ok = escape(s, inClass)
		case inClass:
			ok = s != "&&" && !strings.ContainsAny(s, "[") && (s == "]" || !strings.Contains(s, "]"))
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
			return "", fmt.Errorf("%s is not implemented", s)
		}
		out.WriteString(translated)
	}
	return out.String(), nil
}

func escape(s string, inClass bool) (translated string, ok bool) {
	if len(s) == 2 && strings.Contains("rntfv !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~", s[1:]) {
		return s, true
	}
	var class chars.Ranges
	switch {
	case s == `\s` || s == `\S`:
		class = chars.Space()
	case s == `\d` || s == `\D`:
		class = chars.Category("Nd")
	case strings.HasSuffix(s, "}"):
		class = chars.Category(s[3 : len(s)-1])
	}
	if class == nil {
		return "", false
	}
	if s[1] < 'a' {
		class = class.Complement()
	}
	var out strings.Builder
	for bounds := range slices.Chunk(class, 2) {
		fmt.Fprintf(&out, `\x{%x}-\x{%x}`, bounds[0], bounds[1])
	}
	if inClass {
		return out.String(), true
	}
	return "[" + out.String() + "]", true
}
