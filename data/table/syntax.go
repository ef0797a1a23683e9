package table

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// Python's json writes these three words, which JSON lacks. Strings are matched to be passed over.
var notFinitePattern = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|NaN|-?Infinity`)

// checkSyntax returns nil for one JSON value as Python writes it.
func checkSyntax(text []byte) error {
	if json.Valid(text) {
		return nil
	}
	finite := notFinitePattern.ReplaceAllFunc(text, func(word []byte) []byte {
		if word[0] == '"' {
			return word
		}
		return fmt.Appendf(nil, " %-*d", len(word)-1, 0) // as long, so that offsets hold
	})
	return json.Unmarshal(finite, new(json.RawMessage))
}

// checkLine returns a line as text that can be trusted as a [value].
func checkLine(line []byte) (string, error) {
	if line[0] != '{' {
		return "", fmt.Errorf("the line is not a JSON object, but begins with %.30q: JSON Lines has one object on each line", line)
	}
	syntax, bad := errors.AsType[*json.SyntaxError](checkSyntax(line))
	switch {
	case !bad:
		return string(line), nil
	case int(syntax.Offset) >= len(line) && (strings.Contains(syntax.Error(), "unexpected end") || strings.Contains(syntax.Error(), "character ' '")):
		return "", errors.New("the line ends in the middle of its row: the file is truncated, or spreads a row over several lines, which jq -c mends")
	case bytes.Contains(line, []byte("}\r{")):
		return "", errors.New("the lines end with a lone CR: save the file with LF or CRLF")
	}
	near := line[max(0, syntax.Offset-20):min(int64(len(line)), syntax.Offset+10)]
	return "", fmt.Errorf("the line is not valid JSON at its byte %d, near %q: %w", syntax.Offset, near, syntax)
}

// checkUnicode refuses valid JSON whose text decoders would change in silence.
func checkUnicode(raw string) error {
	if !utf8.ValidString(raw) {
		return errors.New("has text that is not valid UTF-8: save the file as UTF-8")
	}
	for {
		_, escape, found := strings.Cut(raw, `\`)
		if !found {
			return nil
		}
		raw = escape[1:]
		first := escapedRune(escape)
		if !utf16.IsSurrogate(first) {
			continue
		}
		second, found := strings.CutPrefix(escape[len("uD800"):], `\`)
		if !found || utf16.DecodeRune(first, escapedRune(second)) == utf8.RuneError {
			return fmt.Errorf(`has \%.5s, which is half of a surrogate pair: mend or remove that character`, escape)
		}
		raw = second[1:]
	}
}

// escapedRune returns the code after a backslash, or 0 for another kind of escape.
func escapedRune(escape string) rune {
	if escape[0] != 'u' {
		return 0
	}
	code, _ := strconv.ParseUint(escape[1:5], 16, 16)
	return rune(code)
}
