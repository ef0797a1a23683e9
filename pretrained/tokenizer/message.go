package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
)

// A Message is one turn of a conversation, in the layout that chat data sets use. A template does not see
// the optional fields that are empty.
type Message struct {
	Role    string `json:"role" parquet:"role"` // "system", "user", "assistant" or "tool"
	Content string `json:"content" parquet:"content"`

	Name             string     `json:"name,omitempty" parquet:"name,optional"`
	ReasoningContent string     `json:"reasoning_content,omitempty" parquet:"reasoning_content,optional"`
	ToolCalls        []ToolCall `json:"tool_calls,omitempty" parquet:"tool_calls,list,optional"`
	ToolCallID       string     `json:"tool_call_id,omitempty" parquet:"tool_call_id,optional"` // of the call that a tool answers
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
