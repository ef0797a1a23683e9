// Package pipeline runs what a tokenizer.json describes, as Python's tokenizers does.
//
// Added tokens are found first. The text between them is normalized and cut into words, and the model
// cuts each word into tokens.
package pipeline

import (
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/tidwall/gjson"
)

// Token is an id, and the bytes of the text that it stands for. Where the normalizer changed the last
// character, End may lie inside that.
type Token struct{ ID, Start, End int32 }

// Pipeline is safe for concurrent use.
type Pipeline struct {
	Frame Frame

	added         *added
	normalizers   []normalizer
	preTokenizers []preTokenizer
	model         model
	decoders      []func() stage
	vocab         map[string]int32
	tokens        map[int32]string
	size          int
	workspaces    sync.Pool
}

type model interface {
	// tokenize appends a word's tokens, placed within the word.
	tokenize(dst []Token, word string, w *workspace) []Token
}

// New builds a pipeline. For a part that is not implemented, its error is an [*Unsupported].
func New(spec *Spec) (*Pipeline, error) {
	p := &Pipeline{vocab: spec.Model.Vocab}
	for _, c := range components("normalizer", "normalizers", gjson.ParseBytes(spec.Normalizer)) {
		n, err := newNormalizer(c)
		if err != nil {
			return nil, err
		}
		p.normalizers = append(p.normalizers, n)
	}
	byteLevel := false
	for _, c := range components("pre-tokenizer", "pretokenizers", gjson.ParseBytes(spec.PreTokenizer)) {
		if byteLevel {
			return nil, c.unsupported(" after ByteLevel")
		}
		byteLevel = c.kind == "ByteLevel"
		split, err := newPreTokenizer(c)
		if err != nil {
			return nil, err
		}
		p.preTokenizers = append(p.preTokenizers, split)
	}
	for _, c := range components("post-processor", "processors", gjson.ParseBytes(spec.PostProcessor)) {
		if err := p.Frame.wrap(c); err != nil {
			return nil, err
		}
	}
	p.added = newAdded(spec.AddedTokens, p.vocab, p.normalize)
	if err := p.indexTokens(); err != nil {
		return nil, err
	}
	var err error
	if p.model, err = newModel(spec.Model, byteLevel); err != nil {
		return nil, err
	}
	if p.decoders, err = newDecoders(gjson.ParseBytes(spec.Decoder)); err != nil {
		return nil, err
	}
	return p, nil
}

func newModel(m Model, byteLevel bool) (model, error) {
	switch {
	case m.Type == "BPE":
		return newBPE(m, byteLevel)
	case byteLevel:
		return nil, &Unsupported{"WordPiece after ByteLevel"}
	}
	return newWordPiece(m)
}

func (p *Pipeline) indexTokens() error {
	if len(p.vocab) == 0 {
		return errors.New("the vocabulary is empty")
	}
	p.tokens = make(map[int32]string, len(p.vocab)+len(p.added.ids))
	for _, ids := range []map[string]int32{p.vocab, p.added.ids} {
		for token, id := range ids {
			if id < 0 {
				return fmt.Errorf("the token %q has the id %d", token, id)
			}
			if other, ok := p.tokens[id]; ok && other != token {
				return fmt.Errorf("the tokens %q and %q both have the id %d", min(token, other), max(token, other), id)
			}
			p.tokens[id] = token
			p.size = max(p.size, int(id)+1)
		}
	}
	return nil
}

// ID looks a token up as the vocabulary spells it.
func (p *Pipeline) ID(token string) (int, bool) {
	id, ok := p.added.ids[token]
	if !ok {
		id, ok = p.vocab[token]
	}
	return int(id), ok
}

// Token returns an id's token.
func (p *Pipeline) Token(id int32) string { return p.tokens[id] }

// Size returns one more than the highest id.
func (p *Pipeline) Size() int { return p.size }

func (p *Pipeline) normalize(t text) text {
	for _, n := range p.normalizers {
		t = n(t)
	}
	return t
}

// The cache of words is bounded, and so is what a long word leaves behind.
const (
	cachedWords       = 1 << 16
	longestCachedWord = 64
	keptSymbols       = 1 << 16
)

// workspace is what one call at a time works in, so that calls share nothing that changes.
type workspace struct {
	words   map[string][]Token
	symbols []symbol
	queue   queue
}

// Encode returns the tokens of valid UTF-8 of less than 2 GiB, without the frame. A special token stays
// text if keepAsText, which may be nil, says so.
func (p *Pipeline) Encode(s string, keepAsText func(Token) bool) []Token {
	w, ok := p.workspaces.Get().(*workspace)
	if !ok {
		w = &workspace{words: map[string][]Token{}}
	}
	tokens := make([]Token, 0, len(s)/3+1)
	found := func(t Token) { tokens = append(tokens, t) }
	words := func(word text) { tokens = p.appendWord(tokens, word, w) }
	for i := len(p.preTokenizers) - 1; i >= 0; i-- {
		split, next := p.preTokenizers[i], words
		words = func(t text) { split(t, next) }
	}
	p.added.split(text{s: s}, &p.added.raw, keepAsText, found, func(t text) {
		p.added.split(p.normalize(t), &p.added.normalized, keepAsText, found, words)
	})
	if cap(w.symbols) > keptSymbols {
		w.symbols, w.queue = nil, nil
	}
	p.workspaces.Put(w)
	return tokens
}

func (p *Pipeline) appendWord(tokens []Token, word text, w *workspace) []Token {
	start := len(tokens)
	if len(word.s) > longestCachedWord {
		tokens = p.model.tokenize(tokens, word.s, w)
	} else if cached, ok := w.words[word.s]; ok {
		tokens = append(tokens, cached...)
	} else {
		tokens = p.model.tokenize(tokens, word.s, w)
		if len(w.words) == cachedWords {
			clear(w.words)
		}
		w.words[strings.Clone(word.s)] = append([]Token(nil), tokens[start:]...)
	}
	for i, t := range tokens[start:] {
		tokens[start+i] = word.token(t.ID, int(t.Start), int(t.End))
	}
	return tokens
}
