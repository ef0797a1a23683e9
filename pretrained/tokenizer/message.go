package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/chat"
)

// A Message is one turn of a conversation, in the layout that chat data sets use. A template does not see
// the fields after Content that are empty.
type Message struct {
	Role    string `json:"role" parquet:"role"`                          // "system", "user", "assistant" or "tool"
	Content string `json:"content,omitempty" parquet:"content,optional"` // which data sets leave null beside tool calls

	Name             string     `json:"name,omitempty" parquet:"name,optional"`
	ReasoningContent string     `json:"reasoning_content,omitempty" parquet:"reasoning_content,optional"`
	ToolCalls        []ToolCall `json:"tool_calls,omitempty" parquet:"tool_calls,list,optional"`
	ToolCallID       string     `json:"tool_call_id,omitempty" parquet:"tool_call_id,optional"` // of the call that a tool answers
	// Weight is 0 for an answer that is only context, which [Tokenizer.MarkChat] leaves unmarked. Otherwise it is nil or 1.
	Weight *float64 `json:"weight,omitempty" parquet:"weight,optional"`
}

// A ToolCall is the assistant's request to run a tool.
type ToolCall struct {
	ID       string       `json:"id,omitempty" parquet:"id,optional"`
	Type     string       `json:"type,omitempty" parquet:"type,optional"` // "function"
	Function FunctionCall `json:"function" parquet:"function"`
}

// A FunctionCall names a tool and its arguments.
type FunctionCall struct {
	Name string `json:"name" parquet:"name"`
	// Arguments is JSON, and reaches the template as it is. Most templates expect an object.
	Arguments json.RawMessage `json:"arguments,omitempty" parquet:"arguments,optional,json"`
}

// encode returns the message as a template sees it.
func (m Message) encode() (json.RawMessage, error) {
	if m.Role == "" {
		return nil, errors.New(`it has no role: each message needs "role" and "content"`)
	}
	if m.Weight != nil && *m.Weight != 0 && *m.Weight != 1 {
		return nil, fmt.Errorf("its weight is %v, and must be 0 or 1", *m.Weight)
	}
	texts := []string{m.Role, m.Content, m.Name, m.ReasoningContent, m.ToolCallID}
	for _, call := range m.ToolCalls {
		if call.Function.Name == "" {
			return nil, errors.New(`a tool call has no name: each needs "function" with "name" and "arguments"`)
		}
		if len(call.Function.Arguments) > 0 && !json.Valid(call.Function.Arguments) {
			return nil, fmt.Errorf("the arguments of %q are not JSON: %.60q", call.Function.Name, call.Function.Arguments)
		}
		texts = append(texts, call.ID, call.Type, call.Function.Name, string(call.Function.Arguments))
	}
	for _, text := range texts {
		if err := checkText(text); err != nil {
			return nil, err // Marshal would mend it in silence
		}
	}
	return json.Marshal(m)
}

// MarshalJSON writes the content even if it is empty, since templates expect it.
func (m Message) MarshalJSON() ([]byte, error) {
	type fields Message
	return json.Marshal(struct {
		Role    string `json:"role"`
		Content string `json:"content"`
		fields
	}{m.Role, m.Content, fields(m)})
}

func (m Message) isEmpty() bool {
	return m.Content == "" && m.ReasoningContent == "" && len(m.ToolCalls) == 0
}

// weighted returns the assistant's turns without those whose weight is 0.
func weighted(turns []chat.Span, messages []Message) (kept []chat.Span, err error) {
	answers := slices.DeleteFunc(slices.Clone(messages), func(m Message) bool { return m.Role != "assistant" })
	isContext := func(m Message) bool { return m.Weight != nil && *m.Weight == 0 }
	if !slices.ContainsFunc(answers, isContext) {
		return turns, nil
	}
	if len(turns) != len(answers) {
		return nil, fmt.Errorf("an answer has a weight of 0, but the template makes %d turns of the %d answers, so it cannot be told which that is", len(turns), len(answers))
	}
	for i, turn := range turns {
		if !isContext(answers[i]) {
			kept = append(kept, turn)
		}
	}
	return kept, nil
}

// quotesArguments reports whether a template has written a call's arguments as a string in quotes. That happens to
// OpenAI's layout, whose arguments are JSON inside a string, with a template that expects an object.
func quotesArguments(text string, messages []Message) bool {
	for _, m := range messages {
		for _, call := range m.ToolCalls {
			var inner string
			if json.Unmarshal(call.Function.Arguments, &inner) == nil && strings.HasPrefix(inner, `{"`) && !strings.Contains(text, inner) {
				return true
			}
		}
	}
	return false
}
