package main

import (
	"context"
	_ "embed"
	"encoding/json"
	"fmt"
	"iter"
	"os"
	"slices"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/table"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
)

type conversation struct {
	Messages []tokenizer.Message `json:"messages"`
	Tools    []json.RawMessage   `json:"tools,omitempty"`
	Vars     map[string]any      `json:"chat_template_kwargs,omitempty"`
}

// answers holds pairs of a question and its answer, which a language model wrote.
//
//go:embed answers.json
var answers []byte

// conversations gives the rows of --data, or else a set in which the assistant always answers in Go.
func conversations(ctx context.Context) iter.Seq2[conversation, error] {
	if flags.Data != "" {
		return table.Rows[conversation](ctx, flags.Data)
	}
	return func(yield func(conversation, error) bool) {
		var pairs [][2]string
		if err := json.Unmarshal(answers, &pairs); err != nil {
			yield(conversation{}, err)
		}
		for _, pair := range pairs {
			messages := []tokenizer.Message{{Role: "user", Content: pair[0]}, {Role: "assistant", Content: fmt.Sprintf("fmt.Println(%q)", pair[1])}}
			if !yield(conversation{Messages: messages}, nil) {
				return
			}
		}
	}
}

// encodeAll calls use with each conversation's tokens up to --context, of which only the assistant's have labels.
func (a *assistant) encodeAll(ctx context.Context, use func(c conversation, s data.Sequence, cut bool) error) error {
	number := 0
	for c, err := range conversations(ctx) {
		if err != nil {
			return err
		}
		number++
		if number%100_000 == 0 && a.acc.IsMain() {
			a.acc.Logger().Info("reading", "conversations", number)
		}
		tokens, own, err := a.tokenizer.MarkChat(c.Messages, tokenizer.ChatConfig{Tools: c.Tools, Vars: c.Vars, SpecialTokensAsText: *asText})
		if err != nil && len(c.Messages) > 0 { // an empty one is counted with those that have no answer
			return fmt.Errorf("conversation %d of %s: %w", number, flags.Data, err)
		}
		s := data.Sequence{Tokens: slices.Clone(tokens[:min(len(tokens), *contextSize)])}
		s.Labels = slices.Clone(s.Tokens)
		for i := range s.Labels {
			if !own[i] {
				s.Labels[i] = data.Ignored
			}
		}
		if err := use(c, s, len(tokens) > *contextSize); err != nil {
			return err
		}
	}
	return nil
}

func (a *assistant) printTokens(ctx context.Context) error {
	if !a.acc.IsMain() {
		return nil
	}
	return a.encodeAll(ctx, func(_ conversation, s data.Sequence, _ bool) error {
		return json.NewEncoder(os.Stdout).Encode(map[string][]int{"input_ids": s.Tokens, "labels": s.Labels})
	})
}

type set struct {
	training, heldOut data.Slice[data.Sequence]
	question          []tokenizer.Message // the last conversation, up to the assistant's first turn
}

func (a *assistant) readSet(ctx context.Context) (*set, error) {
	var all data.Slice[data.Sequence]
	question := []tokenizer.Message{{Role: "user", Content: "Who are you?"}}
	cut, useless := 0, 0
	err := a.encodeAll(ctx, func(c conversation, s data.Sequence, wasCut bool) error {
		if wasCut {
			cut++
		}
		if s.Targets() == 0 {
			useless++
			return nil
		}
		all = append(all, s)
		if turn := slices.IndexFunc(c.Messages, func(m tokenizer.Message) bool { return m.Role == "assistant" }); turn > 0 {
			question = c.Messages[:turn]
		}
		return nil
	})
	switch {
	case err != nil:
		return nil, err
	case len(all) == 0:
		return nil, fmt.Errorf("none of the %d conversations has an assistant's token among its first %d: check the roles, or raise --context", useless, *contextSize)
	case slices.ContainsFunc(all, func(s data.Sequence) bool { return len(s.Tokens) > a.model.ContextLength() }):
		return nil, fmt.Errorf("the model takes only %d tokens: lower --context", a.model.ContextLength())
	}
	first := len(all) - min(500, int(*holdOut*float64(len(all))))
	a.acc.Logger().Info("conversations", "training", first, "held_out", len(all)-first, "cut_to_context", cut, "skipped_with_no_assistant_token", useless)
	return &set{all[:first], all[first:], question}, nil
}
