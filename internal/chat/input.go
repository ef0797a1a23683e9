package chat

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
	"github.com/tidwall/gjson"
)

// Input is what a template renders. It is JSON so that keys keep their order, which shows in the text.
type Input struct {
	Messages         []json.RawMessage // each an object
	Tools            []json.RawMessage // each an object; nil is Python's None
	Vars             map[string]any    // bos_token and the like: anything that encoding/json writes
	GenerationPrompt bool
}

// vocabulary holds the roles and types that templates build special tokens from, as in '<|' + role + '|>'.
// They count as the template's text.
var vocabulary = []string{"system", "developer", "user", "assistant", "tool", "function", "ipython", "observation", "text", "image", "audio", "video"}

// load makes the input into the template's variables.
func (r *renderer) load(in Input) (err error) {
	if len(in.Messages) == 0 {
		return errors.New("the conversation has no messages")
	}
	r.messages = make([]value, len(in.Messages))
	for i, raw := range in.Messages {
		if r.messages[i], err = r.decodeObject(raw, i); err != nil {
			return fmt.Errorf("reading message %d: %w", i, err)
		}
	}
	tools := make([]value, len(in.Tools))
	for i, raw := range in.Tools {
		if tools[i], err = r.decodeObject(raw, inTools); err != nil {
			return fmt.Errorf("reading tool %d: %w", i, err)
		}
	}
	r.variables["v_documents"] = jinja.None()
	r.variables["v_tools"] = jinja.None()
	if in.Tools != nil {
		r.variables["v_tools"] = jinja.NewList(tools)
	}
	for name, v := range in.Vars {
		if name == "messages" || name == "tools" || name == "add_generation_prompt" {
			return fmt.Errorf("the template variable %q has a setting of its own: use that", name)
		}
		if r.variables["v_"+name], err = decodeVariable(v); err != nil {
			return fmt.Errorf("reading the template variable %q: %w", name, err)
		}
	}
	return nil
}

func decodeVariable(v any) (value, error) {
	switch v := v.(type) {
	case string:
		return jinja.NewString(strings.ToValidUTF8(v, "\ufffd")), nil
	case nil, bool, int, float64: // in JSON 1.0 would become an integer
		return jinja.FromGoValue(v), nil
	}
	raw, err := json.Marshal(v)
	if err != nil {
		return value{}, err
	}
	return decoder{}.decode(raw)
}

func (r *renderer) decodeObject(raw json.RawMessage, message int) (value, error) {
	v, err := decoder{r.pieces, message}.decode(raw)
	if err == nil && !v.IsDict() {
		err = fmt.Errorf("%.40q is not a JSON object", raw)
	}
	return v, err
}

// A decoder reads JSON as Python does, and notes each string as a source if it has a map for them.
type decoder struct {
	pieces  map[identity][]piece
	message int
}

func (d decoder) decode(raw json.RawMessage) (v value, err error) {
	if !utf8.Valid(raw) {
		return v, errors.New("it is not UTF-8")
	}
	if !json.Valid(raw) {
		return v, json.Unmarshal(raw, new(any))
	}
	err = catch(func() { v = d.value(gjson.ParseBytes(raw), "", 0) })
	return v, err
}

// value converts what is under a key.
func (d decoder) value(node gjson.Result, key string, depth int) value {
	if depth > maxDepth {
		fail("it is nested more than %d deep", maxDepth)
	}
	switch {
	case node.Type == gjson.String && (key == "role" || key == "type") && slices.Contains(vocabulary, node.Str):
		return jinja.NewString(node.Str)
	case node.Type == gjson.String && (key == "role" || key == "type" || key == "id"):
		return jinja.NewString(d.string(node, source{message: label}))
	case node.Type == gjson.String:
		return jinja.NewString(d.string(node, source{d.message, key == "name"}))
	case node.Type == gjson.Number && !strings.ContainsAny(node.Raw, ".eE"):
		return jinja.NewInt(parseInteger(node.Raw))
	case node.IsArray():
		var items []value
		for _, item := range node.ForEach {
			items = append(items, d.value(item, key, depth+1))
		}
		return jinja.NewList(items)
	case node.IsObject():
		dict := jinja.NewDict()
		for name, item := range node.ForEach {
			key := d.string(name, source{message: label})
			dict.AsDict().Set(key, d.value(item, key, depth+1))
		}
		return dict
	}
	return jinja.FromGoValue(node.Value())
}

func (d decoder) string(node gjson.Result, from source) string {
	s := node.Str
	if strings.ContainsRune(s, utf8.RuneError) {
		// After half a surrogate pair, gjson loses the next escape. The JSON is valid, so this cannot fail.
		_ = json.Unmarshal([]byte(node.Raw), &s)
	}
	if len(s) == 1 {
		s = strings.Clone(s) // Go shares the memory of strings of one byte
	}
	if d.pieces != nil && s != "" {
		d.pieces[identify(s)] = []piece{{Span{0, len(s)}, &from}}
	}
	return s
}
