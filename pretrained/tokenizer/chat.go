package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sort"
	"strings"
	"unicode/utf8"

	"github.com/gallop-ml/gallop/internal/chat"
	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/pipeline"
)

// ChatConfig says how to lay a conversation out. The zero value suits training.
type ChatConfig struct {
	// GenerationPrompt ends with the opening of an assistant's turn, for the model to go on from.
	GenerationPrompt bool
	// SpecialTokensAsText keeps a special token's text in a message or a tool as text, so that a message
	// cannot end its turn or pose as another. By default it becomes the token, as in transformers.
	SpecialTokensAsText bool
	// Template is the name of one of the model's templates, or the Jinja source of your own. The default is
	// the model's, or with Tools, the one named "tool_use" if it has that.
	Template string
	// Tools describes the tools that the assistant may call, each as a JSON object. Keys keep their order.
	Tools []json.RawMessage
	// Vars are more variables for the template, such as "enable_thinking".
	Vars map[string]any
}

// RenderChat returns a conversation as the text that the model reads. For its ids, call
// [Tokenizer.EncodeChat]: Encode could add a second start token.
func (t *Tokenizer) RenderChat(messages []Message, config ChatConfig) (string, error) {
	config.SpecialTokensAsText = false // the text is the same
	r, err := t.render(messages, config, false)
	return r.text, chatError(err)
}

// EncodeChat returns the ids of a conversation, as apply_chat_template does in Python.
func (t *Tokenizer) EncodeChat(messages []Message, config ChatConfig) ([]int, error) {
	tokens, _, err := t.chatTokens(messages, config, false)
	if err != nil {
		return nil, chatError(err)
	}
	return framed(tokens, pipeline.Frame{}), nil
}

// MarkChat returns the ids of [Tokenizer.EncodeChat], and for each whether the assistant wrote it: those
// from the first of its content through the one that ends its turn. A token that lies partly in a turn
// counts. If the template hides where the turns are, it returns an error. A conversation with no content
// at all, as when a data set calls it something else, gets no marks and a warning.
func (t *Tokenizer) MarkChat(messages []Message, config ChatConfig) (ids []int, assistant []bool, err error) {
	tokens, turns, err := t.chatTokens(messages, config, true)
	if err == nil {
		turns, err = weighted(turns, messages)
	}
	if err != nil {
		return nil, nil, chatError(err)
	}
	if !slices.ContainsFunc(messages, func(m Message) bool { return !m.isEmpty() }) {
		turns = nil
		t.warnedOfEmptiness.Do(func() {
			slog.Warn(`a conversation has no content at all, so none of it is marked: the key of a message's text must be "content"`)
		})
	}
	assistant = make([]bool, len(tokens))
	for i, token := range tokens {
		assistant[i] = overlaps(turns, token)
	}
	return framed(tokens, pipeline.Frame{}), assistant, nil
}

func chatError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("tokenizer: laying out a chat: %w", err)
}

func (t *Tokenizer) prepareChat(messages []Message, config ChatConfig) (*chat.Template, chat.Input, error) {
	input := chat.Input{Tools: config.Tools, Vars: map[string]any{}, GenerationPrompt: config.GenerationPrompt}
	if len(messages) == 0 {
		return nil, input, errors.New("there are no messages")
	}
	for i, message := range messages {
		encoded, err := message.encode()
		if err != nil {
			return nil, input, fmt.Errorf("message %d: %w", i, err)
		}
		input.Messages = append(input.Messages, encoded)
	}
	for role, token := range t.config.named {
		if token != nil {
			input.Vars[role] = token.Content
		}
	}
	maps.Copy(input.Vars, config.Vars)
	template, err := t.templates.choose(config)
	return template, input, err
}

// rendering is a conversation's text, with the places in it that were asked for.
type rendering struct {
	text    string
	turns   []chat.Span // the assistant's
	literal []chat.Span // special tokens that stay text
}

func (t *Tokenizer) render(messages []Message, config ChatConfig, mark bool) (r rendering, err error) {
	template, input, err := t.prepareChat(messages, config)
	switch {
	case err != nil:
	case mark && config.SpecialTokensAsText:
		r, err = t.renderBoth(template, input)
	case mark:
		r.text, r.turns, err = template.AssistantSpans(input, t.special)
	case config.SpecialTokensAsText:
		r.text, r.literal, err = template.RenderProtected(input, t.special)
	default:
		r.text, err = template.Render(input)
	}
	if err == nil && quotesArguments(r.text, messages) {
		t.warnedOfArguments.Do(func() {
			slog.Warn("a tool call's arguments are a string, which this chat template writes in quotes, as it does in transformers: store them as an object")
		})
	}
	return r, err
}

// renderBoth takes two renders. If the template writes the date and midnight falls between them, it tries again.
func (t *Tokenizer) renderBoth(template *chat.Template, input chat.Input) (rendering, error) {
	for range 3 {
		text, turns, err := template.AssistantSpans(input, t.special)
		if err != nil {
			return rendering{}, err
		}
		again, literal, err := template.RenderProtected(input, t.special)
		if err != nil || again == text {
			return rendering{text, turns, literal}, err
		}
	}
	return rendering{}, errors.New("the template gives another text each time: set ChatConfig.Template to one that does not write the time")
}

// chatTokens returns a conversation's tokens, and with mark, the assistant's turns.
func (t *Tokenizer) chatTokens(messages []Message, config ChatConfig, mark bool) ([]pipeline.Token, []chat.Span, error) {
	r, err := t.render(messages, config, mark)
	if err != nil {
		return nil, nil, err
	}
	if err := checkText(r.text); err != nil {
		return nil, nil, err
	}
	if t.engine != nil {
		tokens, err := t.chatWithEngine(r.text, r.literal, mark)
		return tokens, r.turns, err
	}
	var keepAsText func(pipeline.Token) bool
	switch {
	case t.config.SplitSpecial:
		keepAsText = always
	case config.SpecialTokensAsText:
		keepAsText = func(token pipeline.Token) bool { return overlaps(r.literal, token) || t.respelled(r.text, token) }
	}
	return t.pipeline.Encode(r.text, keepAsText), r.turns, nil
}

// respelled reports whether the normalizer made a special token out of other text, which no template would write.
func (t *Tokenizer) respelled(text string, token pipeline.Token) bool {
	end := min(int(token.End)+utf8.UTFMax-1, len(text)) // End may lie inside the last character
	return !strings.Contains(text[token.Start:end], t.pipeline.Token(token.ID))
}

// overlaps reports whether a token has a byte in one of spans, which are in order.
func overlaps(spans []chat.Span, token pipeline.Token) bool {
	i := sort.Search(len(spans), func(i int) bool { return spans[i].End > int(token.Start) })
	return i < len(spans) && spans[i].Start < int(token.End)
}
