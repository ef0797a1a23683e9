package pipeline

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// Merge is two tokens that become one.
type Merge [2]string

// ParseMerge reads the form "left right".
func ParseMerge(line string) (Merge, error) {
	left, right, ok := strings.Cut(line, " ")
	if !ok || strings.Contains(right, " ") {
		return Merge{}, fmt.Errorf("the merge %.60q is not two tokens with a space between them", line)
	}
	return Merge{left, right}, nil
}

// UnmarshalJSON reads a string or a pair.
func (m *Merge) UnmarshalJSON(data []byte) (err error) {
	value := gjson.ParseBytes(data)
	if value.Type == gjson.String {
		*m, err = ParseMerge(value.Str)
		return err
	}
	pair := value.Array()
	if len(pair) != 2 || pair[0].Type != gjson.String || pair[1].Type != gjson.String {
		return fmt.Errorf("the merge %.60s is not a pair of tokens", data)
	}
	*m = Merge{pair[0].Str, pair[1].Str}
	return nil
}

// none stands for an id or a position that does not exist.
const none = -1

// bpe is byte-pair encoding: it starts from a word's letters, and applies the merges in their order.
type bpe struct {
	vocab        map[string]int32
	merges       map[uint64]merge
	byteLevel    bool       // a letter is a byte
	letters      [256]int32 // of one byte
	fallback     [256]int32 // the tokens such as <0x0A>
	unknown      int32
	fuseUnknown  bool
	ignoreMerges bool // a word that is a token stays whole
}

type merge struct{ rank, id int32 }

func pair(left, right int32) uint64 { return uint64(left)<<32 | uint64(right) }

func newBPE(m Model, byteLevel bool) (*bpe, error) {
	switch {
	case m.Dropout != 0:
		return nil, &Unsupported{"BPE with dropout"}
	case m.Prefix != "":
		return nil, &Unsupported{"BPE with a continuing_subword_prefix"}
	case m.Suffix != "":
		return nil, &Unsupported{"BPE with an end_of_word_suffix"}
	}
	b := &bpe{
		vocab:        m.Vocab,
		merges:       make(map[uint64]merge, len(m.Merges)),
		byteLevel:    byteLevel,
		unknown:      none,
		fuseUnknown:  m.FuseUnknown,
		ignoreMerges: m.IgnoreMerges,
	}
	for rank, parts := range m.Merges {
		var ids [3]int32
		for i, token := range [...]string{parts[0], parts[1], parts[0] + parts[1]} {
			if ids[i] = b.id(token); ids[i] == none {
				return nil, fmt.Errorf("the merge %q needs %q, which is not in the vocabulary", parts, token)
			}
		}
		b.merges[pair(ids[0], ids[1])] = merge{int32(rank), ids[2]}
	}
	if m.Unknown != nil {
		if b.unknown = b.id(*m.Unknown); b.unknown == none {
			return nil, fmt.Errorf("the unk_token %q is not in the vocabulary", *m.Unknown)
		}
	}
	for i := range 256 {
		b.letters[i] = b.id(b.spelling(string([]byte{byte(i)})))
		b.fallback[i] = none
		if m.ByteFallback {
			b.fallback[i] = b.id(fmt.Sprintf("<0x%02X>", i))
		}
		if byteLevel && m.ByteFallback && b.letters[i] == none {
			return nil, &Unsupported{"byte_fallback for a ByteLevel vocabulary that lacks a byte"}
		}
	}
	return b, nil
}

func (b *bpe) id(token string) int32 {
	if id, ok := b.vocab[token]; ok {
		return id
	}
	return none
}

func (b *bpe) spelling(word string) string {
	if b.byteLevel {
		return spell(word)
	}
	return word
}

// symbol is a token in a list that shrinks as neighbors merge.
type symbol struct {
	Token
	previous, next int32
}

func (b *bpe) tokenize(dst []Token, word string, w *workspace) []Token {
	if b.ignoreMerges {
		if id := b.id(b.spelling(word)); id != none {
			return append(dst, Token{id, 0, int32(len(word))})
		}
	}
	w.symbols = b.appendLetters(w.symbols[:0], word)
	w.queue = w.queue[:0]
	symbols := w.symbols
	consider := func(left int32) {
		if m, ok := b.mergeAt(symbols, left); ok {
			w.queue.push(candidate(m.rank)<<32 | candidate(left))
		}
	}
	for i := range int32(len(symbols)) {
		consider(i)
	}
	for len(w.queue) > 0 {
		best := w.queue.pop()
		at := int32(best)
		m, ok := b.mergeAt(symbols, at)
		if !ok || m.rank != int32(best>>32) {
			continue // one of the two has merged with another since
		}
		left := &symbols[at]
		right := &symbols[left.next]
		left.ID = m.id
		left.End = right.End
		left.next = right.next
		right.ID = none
		if int(left.next) < len(symbols) {
			symbols[left.next].previous = at
		}
		consider(left.previous)
		consider(at)
	}
	for _, s := range symbols {
		if s.ID != none {
			dst = append(dst, s.Token)
		}
	}
	return dst
}

func (b *bpe) mergeAt(symbols []symbol, left int32) (merge, bool) {
	if left == none || symbols[left].ID == none || int(symbols[left].next) == len(symbols) {
		return merge{}, false
	}
	m, ok := b.merges[pair(symbols[left].ID, symbols[symbols[left].next].ID)]
	return m, ok
}

// appendLetters follows Python's tokenizers in two oddities. A letter that has no token, no fallback and
// no unk_token is dropped. And an unknown letter comes out after the fallback bytes that follow it.
func (b *bpe) appendLetters(symbols []symbol, word string) []symbol {
	add := func(t Token) {
		if t.ID != none {
			at := int32(len(symbols))
			symbols = append(symbols, symbol{t, at - 1, at + 1})
		}
	}
	unknown := Token{ID: none}
	for start := int32(0); int(start) < len(word); {
		end := start + 1
		id := b.letters[word[start]]
		if !b.byteLevel && word[start] >= utf8.RuneSelf {
			_, size := utf8.DecodeRuneInString(word[start:])
			end = start + int32(size)
			id = b.id(word[start:end])
		}
		switch {
		case id != none:
			add(unknown)
			unknown.ID = none
			add(Token{id, start, end})
		case b.hasFallback(word[start:end]):
			for i := start; i < end; i++ {
				add(Token{b.fallback[word[i]], i, i + 1})
			}
		case b.fuseUnknown && unknown.ID != none:
			unknown.End = end
		default:
			add(unknown)
			unknown = Token{b.unknown, start, end}
		}
		start = end
	}
	add(unknown)
	return symbols
}

func (b *bpe) hasFallback(letter string) bool {
	for i := range len(letter) {
		if b.fallback[letter[i]] == none {
			return false
		}
	}
	return true
}
