package chat

import (
	"iter"
	"strings"
)

// A tokenSet finds special tokens in a text.
type tokenSet struct {
	budget *budget
	tokens []string
	starts [256]bool
}

func (b *budget) tokenSet(tokens []string) *tokenSet {
	set := &tokenSet{budget: b, tokens: tokens}
	for _, token := range tokens {
		if token != "" {
			set.starts[token[0]] = true
		}
	}
	return set
}

// find yields the tokens within a part of text as a tokenizer finds them: the leftmost, then the longest.
func (set *tokenSet) find(text string, within Span) iter.Seq[Span] {
	return func(yield func(Span) bool) {
		for at := within.Start; at < within.End; {
			length := set.longest(text[at:within.End])
			if length > 0 && !yield(Span{at, at + length}) {
				return
			}
			at += max(length, 1)
		}
	}
}

// longest returns the length of the longest token that text starts with.
func (set *tokenSet) longest(text string) (length int) {
	if !set.starts[text[0]] {
		return 0
	}
	set.budget.spend(1 + len(set.tokens)/32)
	for _, token := range set.tokens {
		if len(token) > length && strings.HasPrefix(text, token) {
			length = len(token)
		}
	}
	return length
}
