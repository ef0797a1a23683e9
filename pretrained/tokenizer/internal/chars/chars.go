// Package chars classifies characters as Python's tokenizers does.
//
// That library mixes several versions of Unicode, since its regular expressions, its normal forms and
// BERT's rules each bring their own tables, and Go's version changes with the toolchain. So the tables
// here come from asking the library about every character.
package chars

//go:generate sh -c "$GALLOP_TEST_PYTHON generate.py"

import (
	"slices"
	"strings"
	"sync"
	"unicode"
)

// Ranges holds the first and the last character of each range.
type Ranges []rune

// Set holds one bit for each character up to its last.
type Set []uint64

// Has reports whether r is in the set.
func (s Set) Has(r rune) bool {
	i := uint(r) / 64
	return i < uint(len(s)) && s[i]>>(uint(r)%64)&1 != 0
}

// Set returns the same characters in the form that is quick to look up.
func (r Ranges) Set() Set {
	if len(r) == 0 {
		return nil
	}
	set := make(Set, slices.Max(r)/64+1)
	for bounds := range slices.Chunk(r, 2) {
		for c := bounds[0]; c <= bounds[1]; c++ {
			if c%64 == 0 && c+63 <= bounds[1] {
				set[c/64] = ^uint64(0)
				c += 63
				continue
			}
			set[c/64] |= 1 << (c % 64)
		}
	}
	return set
}

// Complement returns all other characters.
func (r Ranges) Complement() (others Ranges) {
	sorted := slices.SortedFunc(slices.Chunk(r, 2), func(a, b Ranges) int { return int(a[0] - b[0]) })
	var next rune
	for _, bounds := range sorted {
		if next < bounds[0] {
			others = append(others, next, bounds[0]-1)
		}
		next = bounds[1] + 1
	}
	if next <= unicode.MaxRune {
		others = append(others, next, unicode.MaxRune)
	}
	return others
}

// Category returns a general category such as "L" or "Lu", or nil if there is none of that name.
func Category(name string) (all Ranges) {
	for category, ranges := range categories {
		if name != "" && strings.HasPrefix(category, name) {
			all = append(all, ranges...)
		}
	}
	return all
}

// Space returns what \s matches.
func Space() Ranges { return space }

// The sets are built on first use, so that importing the package costs nothing.
var (
	Word        = sync.OnceValue(word.Set)        // cannot touch an added token that is a single word
	Numeric     = sync.OnceValue(numeric.Set)     // what the pre-tokenizer Digits splits at
	Punctuation = sync.OnceValue(punctuation.Set) // what BERT splits at
	Control     = sync.OnceValue(control.Set)     // what BERT removes
	Chinese     = sync.OnceValue(chinese.Set)     // what BERT puts between spaces
	Accents     = sync.OnceValue(accents.Set)     // what uncased BERT removes
)

var lower = sync.OnceValue(func() map[rune]rune {
	table := make(map[rune]rune, len(lowercase)/2)
	for pair := range slices.Chunk(lowercase, 2) {
		table[pair[0]] = pair[1]
	}
	return table
})

// Char is a character, and the offset of the byte in the user's text that it came from.
type Char struct {
	Rune   rune
	Source int32
}

// Lower appends text to dst in lower case. It takes each character alone, so there is no final sigma.
func Lower(dst, text []Char) []Char {
	table := lower()
	for _, c := range text {
		switch {
		case 'A' <= c.Rune && c.Rune <= 'Z':
			c.Rune += 'a' - 'A'
		case c.Rune == 'İ':
			dst = append(dst, Char{'i', c.Source})
			c.Rune = '\u0307'
		case c.Rune > unicode.MaxASCII && table[c.Rune] != 0:
			c.Rune = table[c.Rune]
		}
		dst = append(dst, c)
	}
	return dst
}
