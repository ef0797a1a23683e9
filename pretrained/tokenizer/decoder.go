package tokenizer

import (
	"fmt"

	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/pipeline"
)

// A DecodeOption is an optional argument of [Tokenizer.Decode] and [Tokenizer.NewDecoder].
type DecodeOption func(*decoding)

type decoding struct{ skipSpecial bool }

// SkipSpecialTokens leaves special tokens out of the text.
func SkipSpecialTokens() DecodeOption { return func(d *decoding) { d.skipSpecial = true } }

// Decode returns the text of ids, as tokenizer.decode does in Python. Bytes that are no character become
// U+FFFD. An id that has no token is an error, where Python leaves it out.
func (t *Tokenizer) Decode(ids []int, options ...DecodeOption) (string, error) {
	d := t.NewDecoder(options...)
	if t.engine != nil {
		return d.window.decode(ids)
	}
	for _, id := range ids {
		if !d.stream.Write(id) {
			return "", t.noToken(id)
		}
	}
	return d.Flush(), nil
}

func (t *Tokenizer) noToken(id int) error {
	return fmt.Errorf("tokenizer: decoding: no token has the id %d (the highest is %d): leave out masked labels, and check that the tokenizer is the model's", id, t.Size()-1)
}

// A Decoder turns ids into text as they come. Its pieces are whole characters, and together they are what
// [Tokenizer.Decode] returns. It is for one goroutine at a time.
type Decoder struct {
	tokenizer *Tokenizer
	decoding
	// Exactly one of these two is set.
	stream *pipeline.Stream
	window *window
}

// NewDecoder starts a text.
func (t *Tokenizer) NewDecoder(options ...DecodeOption) *Decoder {
	d := &Decoder{tokenizer: t}
	for _, option := range options {
		if option != nil {
			option(&d.decoding)
		}
	}
	d.start()
	return d
}

func (d *Decoder) start() {
	if t := d.tokenizer; t.engine != nil {
		d.window = &window{tokenizer: t, skipSpecial: d.skipSpecial}
	} else {
		d.stream = t.pipeline.NewStream(d.skipSpecial, t.cleanUp)
	}
}

// Next returns the text that an id adds, which is "" while a later id could still change it. After an
// error, the decoder is as if it had not been given the id.
func (d *Decoder) Next(id int) (string, error) {
	if d.window != nil {
		return d.window.next(id)
	}
	if !d.stream.Write(id) {
		return "", d.tokenizer.noToken(id)
	}
	return d.stream.Read(), nil
}

// Flush ends the text, and returns what Next held back. The next id starts a new text.
func (d *Decoder) Flush() string {
	defer d.start()
	if d.window != nil {
		return d.window.held
	}
	d.stream.Close()
	return d.stream.Read()
}
