package main

import (
	"cmp"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/torch"
)

const (
	byteTokens = 256
	maxTokens  = math.MaxInt16 + 1
	maxWord    = 32 // bytes
)

// word matches a line break with its indent, or else a part of a name, a number or a run of signs, with the space before it.
var word = regexp.MustCompile(`\n+\t*| ?[A-Z]?[a-z]+| ?[A-Z]+| ?[0-9]+| ?[[:punct:]]+|[^\n]`)

// A vocabulary has a token for each byte, and may have more for whole words. With those, a small model spends its
// little training on syntax and not on spelling.
type vocabulary struct {
	words []string
	ids   map[string]int16
}

// newVocabulary adds the commonest words of a text to the bytes, until it has size tokens or there are no more.
func newVocabulary(text []byte, size int) *vocabulary {
	v := &vocabulary{ids: map[string]int16{}}
	for b := range byteTokens {
		v.add(string([]byte{byte(b)}))
	}
	if size == byteTokens {
		return v
	}
	counts := map[string]int{}
	for _, w := range word.FindAll(text, -1) {
		if len(w) > 1 && len(w) <= maxWord {
			counts[string(w)]++
		}
	}
	commonest := slices.SortedFunc(maps.Keys(counts), func(a, b string) int {
		return cmp.Or(cmp.Compare(counts[b], counts[a]), strings.Compare(a, b)) // every rank must get one order
	})
	for _, w := range commonest[:min(len(commonest), size-byteTokens)] {
		v.add(w)
	}
	return v
}

func (v *vocabulary) add(w string) {
	v.ids[w] = int16(len(v.words))
	v.words = append(v.words, w)
}

func (v *vocabulary) size() int { return len(v.words) }

// spellings returns a row of bytes for each token, padded with zeros.
func (v *vocabulary) spellings() *torch.Tensor {
	rows := make([]byte, v.size()*maxWord)
	for id, w := range v.words {
		copy(rows[id*maxWord:], w)
	}
	return torch.FromSlice(rows, v.size(), maxWord)
}

// covers reports whether each word of a text is one token.
func (v *vocabulary) covers(text []byte) bool {
	for _, w := range word.FindAll(text, -1) {
		if _, known := v.ids[string(w)]; !known {
			return false
		}
	}
	return true
}

// encode spells a word that has no token with the longest tokens that fit.
func (v *vocabulary) encode(text []byte) (tokens []int16) {
	for _, w := range word.FindAll(text, -1) {
		for len(w) > 0 {
			id, length := v.longestPrefix(w)
			tokens = append(tokens, id)
			w = w[length:]
		}
	}
	return tokens
}

func (v *vocabulary) longestPrefix(w []byte) (id int16, length int) {
	for length = min(len(w), maxWord); length > 1; length-- {
		if id, known := v.ids[string(w[:length])]; known {
			return id, length
		}
	}
	return int16(w[0]), 1
}
