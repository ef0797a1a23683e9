package pipeline

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// wordPiece takes the longest token that fits, again and again. If none does, the whole word is unknown.
type wordPiece struct {
	first, later map[string]int32 // later has the tokens with the prefix, without it
	unknown      int32
	longestWord  int // in characters
	longestToken int // in bytes
}

func newWordPiece(m Model) (*wordPiece, error) {
	if m.Unknown == nil || m.LongestWord <= 0 {
		return nil, errors.New("WordPiece needs an unk_token and max_input_chars_per_word")
	}
	unknown, ok := m.Vocab[*m.Unknown]
	if !ok {
		return nil, fmt.Errorf("the unk_token %q is not in the vocabulary", *m.Unknown)
	}
	p := &wordPiece{first: m.Vocab, later: map[string]int32{}, unknown: unknown, longestWord: m.LongestWord}
	for token, id := range m.Vocab {
		p.longestToken = max(p.longestToken, len(token))
		if rest, ok := strings.CutPrefix(token, m.Prefix); ok {
			p.later[rest] = id
		}
	}
	return p, nil
}

func (p *wordPiece) tokenize(dst []Token, word string, _ *workspace) []Token {
	unknown := Token{p.unknown, 0, int32(len(word))}
	if utf8.RuneCountInString(word) > p.longestWord {
		return append(dst, unknown)
	}
	before := len(dst)
	vocab := p.first
	for start := 0; start < len(word); {
		id, size := p.longestPrefix(vocab, word[start:])
		if size == 0 {
			return append(dst[:before], unknown)
		}
		dst = append(dst, Token{id, int32(start), int32(start + size)})
		start += size
		vocab = p.later
	}
	return dst
}

func (p *wordPiece) longestPrefix(vocab map[string]int32, s string) (id int32, size int) {
	for size := min(len(s), p.longestToken); size > 0; size-- {
		if size < len(s) && !utf8.RuneStart(s[size]) {
			continue
		}
		if id, ok := vocab[s[:size]]; ok {
			return id, size
		}
	}
	return none, 0
}
