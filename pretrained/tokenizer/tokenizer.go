package tokenizer

import (
	"fmt"
	"slices"
	"sync"
	"unicode/utf8"

	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/pipeline"
)

// A Tokenizer turns text into ids and back. [Load] makes one. It is safe for concurrent use.
type Tokenizer struct {
	// Exactly one of these two is set.
	pipeline *pipeline.Pipeline
	engine   Engine

	files     files
	config    *config
	special   []string // the special tokens' texts
	cleanUp   bool     // decoding removes spaces before punctuation
	templates *templates

	warnedOfArguments, warnedOfEmptiness sync.Once
}

// An EncodeOption is an optional argument of [Tokenizer.Encode].
type EncodeOption func(*encoding)

type encoding struct{ bare, asText bool }

// NoSpecialTokens leaves out the tokens that the model puts around a text, such as its start token. It is
// add_special_tokens=False in Python.
func NoSpecialTokens() EncodeOption { return func(e *encoding) { e.bare = true } }

// SpecialTokensAsText encodes a special token's text, such as "<|im_end|>", like any other text. Use it
// for text that you do not trust. It is split_special_tokens=True in Python.
func SpecialTokensAsText() EncodeOption { return func(e *encoding) { e.asText = true } }

// Encode returns the ids of a text, as tokenizer(text).input_ids does in Python. It never truncates or
// pads. The text must be valid UTF-8 of at most 256 MiB.
func (t *Tokenizer) Encode(text string, options ...EncodeOption) ([]int, error) {
	var e encoding
	for _, option := range options {
		if option != nil {
			option(&e)
		}
	}
	if err := checkText(text); err != nil {
		return nil, fmt.Errorf("tokenizer: encoding: %w", err)
	}
	if t.engine != nil {
		return t.encodeWithEngine(text, e)
	}
	var keepAsText func(pipeline.Token) bool
	if e.asText || t.config.SplitSpecial {
		keepAsText = always
	}
	frame := t.pipeline.Frame
	if e.bare {
		frame = pipeline.Frame{}
	}
	return framed(t.pipeline.Encode(text, keepAsText), frame), nil
}

func always(pipeline.Token) bool { return true }

func framed(tokens []pipeline.Token, frame pipeline.Frame) []int {
	ids := slices.Grow([]int{}, len(frame.Before)+len(tokens)+len(frame.After))
	ids = append(ids, frame.Before...)
	for _, token := range tokens {
		ids = append(ids, int(token.ID))
	}
	return append(ids, frame.After...)
}

// longestText keeps offsets within 32 bits, with room for what normalizing adds.
const longestText = 256 << 20

func checkText(text string) error {
	if len(text) > longestText {
		return fmt.Errorf("the text has %d bytes, and the limit is 256 MiB: encode it in parts", len(text))
	}
	if utf8.ValidString(text) {
		return nil
	}
	at := 0
	for {
		r, size := utf8.DecodeRuneInString(text[at:])
		if r == utf8.RuneError && size == 1 {
			return fmt.Errorf("the text is not UTF-8 at byte %d (%#x): convert it, or mend it with strings.ToValidUTF8", at, text[at])
		}
		at += size
	}
}

// ID returns the id of one token, spelled as in the vocabulary: "<|im_end|>", or "Ġthe" for GPT-2's " the".
func (t *Tokenizer) ID(token string) (int, bool) {
	if t.engine != nil {
		return t.engine.ID(token)
	}
	return t.pipeline.ID(token)
}

// Size returns one more than the highest id, added tokens included. A model's embedding may have more rows.
func (t *Tokenizer) Size() int {
	if t.engine != nil {
		return t.engine.Size()
	}
	return t.pipeline.Size()
}

// BOS returns the id of the start token, if there is one.
func (t *Tokenizer) BOS() (int, bool) { return t.roleID("bos_token") }

// EOS returns the id of the end token, if there is one.
func (t *Tokenizer) EOS() (int, bool) { return t.roleID("eos_token") }

// Pad returns the id of the padding token, if there is one. It is often the end token too, so tell
// padding by its position and not by this id.
func (t *Tokenizer) Pad() (int, bool) { return t.roleID("pad_token") }

func (t *Tokenizer) roleID(role string) (int, bool) {
	token := t.config.token(role)
	if token == "" {
		return 0, false
	}
	return t.ID(token)
}
