package pipeline

import (
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/chars"
)

// text is a part of the user's text, perhaps rewritten, that knows where each of its bytes came from.
type text struct {
	s       string
	offset  int32   // where s starts, while it is unchanged
	sources []int32 // for each byte, once it is changed
}

func (t text) source(i int) int32 {
	if t.sources == nil {
		return t.offset + int32(i)
	}
	return t.sources[i]
}

// token places an id at the bytes from start to end.
func (t text) token(id int32, start, end int) Token {
	first, last := t.source(start), t.source(end-1) // normal forms reorder marks
	return Token{id, min(first, last), max(first, last) + 1}
}

func (t text) slice(start, end int) text {
	if t.sources == nil {
		return text{s: t.s[start:end], offset: t.offset + int32(start)}
	}
	return text{s: t.s[start:end], sources: t.sources[start:end]}
}

// rewrite builds a changed text.
type rewrite struct {
	s       strings.Builder
	sources []int32
}

func newRewrite(size int) *rewrite {
	w := &rewrite{sources: make([]int32, 0, size)}
	w.s.Grow(size)
	return w
}

func (w *rewrite) insert(s string, source int32) {
	w.s.WriteString(s)
	for range len(s) {
		w.sources = append(w.sources, source)
	}
}

func (w *rewrite) keep(t text) {
	w.s.WriteString(t.s)
	for i := range len(t.s) {
		w.sources = append(w.sources, t.source(i))
	}
}

func (w *rewrite) text() text { return text{s: w.s.String(), sources: w.sources} }

// prepend leaves empty text empty.
func (t text) prepend(prefix string) text {
	if t.s == "" {
		return t
	}
	w := newRewrite(len(prefix) + len(t.s))
	w.insert(prefix, t.source(0))
	w.keep(t)
	return w.text()
}

func (t text) replace(from, to string) text {
	count := strings.Count(t.s, from)
	if count == 0 {
		return t
	}
	w := newRewrite(len(t.s) + count*(len(to)-len(from)))
	for range count {
		i := strings.Index(t.s, from)
		w.keep(t.slice(0, i))
		w.insert(to, t.source(i+len(from)-1))
		t = t.slice(i+len(from), len(t.s))
	}
	w.keep(t)
	return w.text()
}

// pass appends a changed form of its characters to dst.
type pass func(dst, characters []chars.Char) []chars.Char

func (t text) apply(passes ...pass) text {
	characters := make([]chars.Char, 0, len(t.s))
	for i, r := range t.s {
		characters = append(characters, chars.Char{Rune: r, Source: t.source(i)})
	}
	var spare []chars.Char
	for _, pass := range passes {
		characters, spare = pass(slices.Grow(spare[:0], len(characters)), characters), characters
	}
	w := newRewrite(len(t.s))
	for _, c := range characters {
		w.s.WriteRune(c.Rune)
		for range utf8.RuneLen(c.Rune) {
			w.sources = append(w.sources, c.Source)
		}
	}
	return w.text()
}
