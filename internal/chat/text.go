package chat

import (
	"sort"
	"strings"
	"unicode"
	"unsafe"

	"github.com/ardanlabs/jinja"
)

// A source is a string in the input.
type source struct {
	message int  // its message's index, inTools or label
	name    bool // it is under the key "name"
}

const (
	inTools = -1
	label   = -2 // a key, role, type or id, which says nothing about where its message is
)

// A piece is a part of a string that came from a source.
type piece struct {
	Span
	*source
}

// An identity tells a string from others with the same text. The library's strings have no room for
// their pieces, but it hands them on without copying, so the pieces are kept by address.
type identity struct {
	data   *byte
	length int
}

func identify(s string) identity { return identity{unsafe.StringData(s), len(s)} }

// A builder makes a string, and keeps its pieces.
type builder struct {
	r      *renderer
	text   strings.Builder
	pieces []piece
}

func (b *builder) Len() int { return b.text.Len() }

// literal appends text that has no source.
func (b *builder) literal(s string) {
	b.r.allocate(1, len(s))
	b.text.WriteString(s)
}

func (b *builder) sourced(s string, from *source) {
	b.mark(Span{0, len(s)}, from)
	b.literal(s)
}

// mark adds a piece, at a place that is relative to the end of the text.
func (b *builder) mark(place Span, from *source) {
	if place.Start < place.End {
		b.r.allocate(1, valueBytes)
		b.pieces = append(b.pieces, piece{Span{b.Len() + place.Start, b.Len() + place.End}, from})
	}
}

func (b *builder) add(s string) { b.addPart(s, 0, len(s)) }

// addPart appends s[start:end].
func (b *builder) addPart(s string, start, end int) {
	for _, p := range overlapping(b.r.pieces[identify(s)], Span{start, end}) {
		b.mark(Span{max(p.Start, start) - start, min(p.End, end) - start}, p.source)
	}
	b.literal(s[start:end])
}

// addMapped appends f(s). If f gives the same for the pieces one by one, they keep their sources.
// Otherwise all of the result counts as the first one's.
func (b *builder) addMapped(s string, f func(string) string) {
	b.r.spend(len(s) / 4)
	whole, pieces := f(s), b.r.pieces[identify(s)]
	switch {
	case len(pieces) == 0:
		b.literal(whole)
		return
	case pieces[0].Span == Span{0, len(s)}:
		b.sourced(whole, pieces[0].source)
		return
	}
	mapped := builder{r: b.r}
	at := 0
	for _, p := range pieces {
		mapped.literal(f(s[at:p.Start]))
		mapped.sourced(f(s[p.Start:p.End]), p.source)
		at = p.End
	}
	mapped.literal(f(s[at:]))
	if mapped.text.String() != whole {
		b.sourced(whole, pieces[0].source)
		return
	}
	b.add(mapped.finish())
}

func (b *builder) finish() string {
	s := b.text.String()
	if len(b.pieces) > 0 {
		b.r.allocate(2, valueBytes)
		b.r.pieces[identify(s)] = b.pieces
	}
	return s
}

func (b *builder) value() value { return jinja.NewString(b.finish()) }

func (r *renderer) concat(left, right string) value {
	b := builder{r: r}
	r.spend((len(left) + len(right)) / (16 * bytesPerStep))
	b.text.Grow(len(left) + len(right))
	b.add(left)
	b.add(right)
	return b.value()
}

func (r *renderer) substring(s string, start, end int) value {
	if end-start == len(s) {
		return jinja.NewString(s)
	}
	b := builder{r: r}
	b.addPart(s, start, end)
	return b.value()
}

func (r *renderer) mapped(s string, f func(string) string) value {
	b := builder{r: r}
	b.addMapped(s, f)
	return b.value()
}

// overlapping returns the pieces that share a byte with a span.
func overlapping(pieces []piece, s Span) []piece {
	pieces = pieces[sort.Search(len(pieces), func(i int) bool { return pieces[i].End > s.Start }):]
	return pieces[:sort.Search(len(pieces), func(i int) bool { return pieces[i].Start >= s.End })]
}

// isSpace is Python's str.isspace, which counts four more control characters than Go does.
func isSpace(c rune) bool { return unicode.IsSpace(c) || (c >= 0x1c && c <= 0x1f) }

func isBlank(s string) bool { return strings.TrimLeftFunc(s, isSpace) == "" }
