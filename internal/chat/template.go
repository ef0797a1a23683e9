// Package chat renders a Hugging Face chat template as transformers does, and finds the assistant's text.
package chat

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/ardanlabs/jinja"
)

// A Template is a parsed chat template. It is safe for concurrent use.
type Template struct{ program *jinja.Template }

// Input is what a template renders.
type Input struct {
	Messages         []json.RawMessage // each a JSON object
	Tools            []json.RawMessage // nil is Python's None
	Vars             map[string]any    // bos_token and the like; anything that encoding/json writes
	GenerationPrompt bool
}

// A Span is the bytes from Start up to End of a rendered text.
type Span struct{ Start, End int }

// Parse reads a template's source.
func Parse(source string) (*Template, error) {
	program, err := jinja.Compile(strings.TrimSuffix(source, "\n"))
	if err != nil {
		return nil, fmt.Errorf("reading the chat template: %w", err)
	}
	return &Template{program}, nil
}

// Render returns the conversation's text.
func (t *Template) Render(in Input) (string, error) {
	data, err := json.Marshal(map[string]any{"messages": in.Messages, "tools": in.Tools, "add_generation_prompt": in.GenerationPrompt})
	if err != nil {
		return "", err
	}
	vars := map[string]any{}
	for name, value := range in.Vars {
		vars[name] = value
	}
	if err := json.Unmarshal(data, &vars); err != nil {
		return "", err
	}
	return t.program.Render(vars)
}

// AssistantSpans returns Render's text, and the assistant's parts of it in order.
// endTokens are the special tokens that may end a turn.
func (t *Template) AssistantSpans(in Input, endTokens []string) (text string, spans []Span, err error) {
	if text, err = t.Render(in); err != nil {
		return "", nil, err
	}
	for i, raw := range in.Messages {
		var message struct{ Role string }
		if err := json.Unmarshal(raw, &message); err != nil {
			return "", nil, err
		}
		if message.Role != "assistant" {
			continue
		}
		before, err := t.Render(Input{in.Messages[:i], in.Tools, in.Vars, true})
		if err != nil {
			return "", nil, err
		}
		through, err := t.Render(Input{in.Messages[:i+1], in.Tools, in.Vars, false})
		if err != nil {
			return "", nil, err
		}
		if !strings.HasPrefix(text, through) || !strings.HasPrefix(through, before) {
			return "", nil, fmt.Errorf("the chat template rewrites the turns before message %d", i)
		}
		spans = append(spans, Span{len(before), len(strings.TrimRight(through, "\n"))})
	}
	return text, spans, nil
}

// RenderProtected returns Render's text, and the places in it, in order, where the text of one of
// specialTokens came from the messages or the tools.
func (t *Template) RenderProtected(in Input, specialTokens []string) (text string, literal []Span, err error) {
	for i, raw := range in.Messages {
		var message any
		if err := json.Unmarshal(raw, &message); err != nil {
			return "", nil, err
		}
		for _, token := range specialTokens {
			if strings.Contains(fmt.Sprint(message), token) {
				return "", nil, fmt.Errorf("message %d holds %s, which cannot be kept as text yet", i, token)
			}
		}
	}
	text, err = t.Render(in)
	return text, nil, err
}
