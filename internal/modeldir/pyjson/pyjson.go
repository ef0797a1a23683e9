// Package pyjson reads the JSON of a model's settings, which Python writes and people edit. It needs no libtorch.
package pyjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Python's json writes this word, as in Mamba 2's time_step_limit. Strings are matched to be passed over.
var infinity = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|Infinity`)

// Standard returns a file's content as JSON that any parser takes, or an error that names the line.
func Standard(content []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	if err != nil || json.Valid(text) {
		return text, err
	}
	text = infinity.ReplaceAllFunc(text, func(word []byte) []byte {
		if word[0] == '"' {
			return word
		}
		return []byte("1e999") // which Python reads as the same
	})
	err = json.Unmarshal(text, new(json.RawMessage))
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok && len(text) > 0 {
		at := min(max(0, int(syntax.Offset)-1), len(text))
		near := text[max(0, at-30):min(len(text), at+30)]
		return nil, fmt.Errorf("%w, in line %d, near %q", err, 1+bytes.Count(text[:at], []byte("\n")), near)
	}
	return text, err
}
