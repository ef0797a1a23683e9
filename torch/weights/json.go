package weights

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf8"

	"github.com/gallop-ml/gallop/internal/tensorfile"
)

// checkJSON refuses text that is not one JSON value within the limits.
func checkJSON(what string, data []byte) error {
	depth, quoted := 0, false
	for i := 0; i < len(data); i++ {
		switch c := data[i]; {
		case quoted && c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case quoted:
		case c == '[' || c == '{':
			if depth++; depth > tensorfile.MaxDepth {
				return tensorfile.TooDeep()
			}
		case c == ']' || c == '}':
			depth--
		}
	}
	if !utf8.Valid(data) {
		return tensorfile.Damaged("%s is not UTF-8", what)
	}
	if json.Valid(data) {
		return nil
	}
	err := json.Unmarshal(data, new(struct{}))
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		if syntax.Offset >= int64(len(data)) && depth > 0 {
			return tensorfile.Truncated("%s ends in the middle of its JSON", what)
		}
		err = fmt.Errorf("%w at byte %d", err, syntax.Offset)
	}
	return tensorfile.Damaged("%s is not JSON: %v", what, err)
}

// eachMember calls f for the members of an object in valid JSON. Unlike json.Unmarshal it keeps the
// case of keys, and refuses one that is repeated, since readers disagree on which counts.
func eachMember(what string, data []byte, f func(key string, value json.RawMessage) error) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	if first, _ := decoder.Token(); first != json.Delim('{') {
		return tensorfile.Damaged("%s is not a JSON object", what)
	}
	seen := map[string]bool{}
	for decoder.More() {
		token, err := decoder.Token()
		key, _ := token.(string)
		var value json.RawMessage
		if err := errors.Join(err, decoder.Decode(&value)); err != nil {
			return tensorfile.Damaged("%s is not JSON: %v", what, err)
		}
		if seen[key] {
			return tensorfile.Damaged("%s has %.200q twice", what, key)
		}
		seen[key] = true
		if err := f(key, value); err != nil {
			return err
		}
	}
	return nil
}

// stringOf and intsOf refuse null, which json.Unmarshal would take for a zero.
func stringOf(value json.RawMessage) (s string, ok bool) {
	ok = bytes.HasPrefix(value, []byte(`"`)) && json.Unmarshal(value, &s) == nil
	return s, ok
}

func intsOf(value json.RawMessage) (ints []int, ok bool) {
	ok = len(value) > 0 && !bytes.Contains(value, []byte("null")) && json.Unmarshal(value, &ints) == nil
	return ints, ok
}

// marshal is json.Marshal without the escapes for HTML. Its callers' values cannot fail.
func marshal(value any, indent string) []byte {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		panic(err)
	}
	return bytes.TrimSuffix(text.Bytes(), []byte("\n"))
}
