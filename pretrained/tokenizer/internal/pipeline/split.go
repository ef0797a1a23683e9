package pipeline

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/chars"
	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/pattern"
)

// gpt2Words is the expression that ByteLevel splits with.
const gpt2Words = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`

// preTokenizer cuts text into words, which no token crosses. Neither text nor any word is empty.
type preTokenizer func(t text, word func(text))

func newPreTokenizer(c component) (preTokenizer, error) {
	switch c.kind {
	case "ByteLevel":
		return newByteLevel(c)
	case "Split":
		return newSplit(c)
	case "Metaspace":
		return newMetaspace(c)
	case "Digits":
		var s struct {
			typed
			Individual bool `json:"individual_digits"`
		}
		err := c.read(&s)
		digits := splitter{find: findCharacter(chars.Numeric().Has), behavior: contiguous}
		if s.Individual {
			digits.behavior = isolated
		}
		return digits.split, err
	case "BertPreTokenizer":
		spaces := splitter{find: findCharacter(unicode.IsSpace), behavior: removed}
		punctuation := splitter{find: findCharacter(chars.Punctuation().Has), behavior: isolated}
		return func(t text, word func(text)) {
			spaces.split(t, func(t text) { punctuation.split(t, word) })
		}, c.read(&typed{})
	}
	return nil, c.unsupported("")
}

// newByteLevel leaves the spelling of bytes as letters to the model, which does it only for new words.
func newByteLevel(c component) (preTokenizer, error) {
	s := byteLevel{UseRegex: true}
	if err := c.read(&s); err != nil {
		return nil, err
	}
	var words splitter
	if s.UseRegex {
		compiled, err := pattern.Compile(gpt2Words)
		if err != nil {
			return nil, err
		}
		words.find = compiled.Find
	}
	return func(t text, word func(text)) {
		if s.AddPrefixSpace && t.s[0] != ' ' {
			t = t.prepend(" ")
		}
		if s.UseRegex {
			words.split(t, word)
		} else {
			word(t)
		}
	}, nil
}

func newMetaspace(c component) (preTokenizer, error) {
	s, err := c.metaspace()
	words := splitter{find: findString(s.Replacement), behavior: mergedWithNext}
	return func(t text, word func(text)) {
		t = t.replace(" ", s.Replacement)
		wanted := s.Scheme == "always" || s.Scheme == "first" && t.source(0) == 0
		if wanted && !strings.HasPrefix(t.s, s.Replacement) {
			t = t.prepend(s.Replacement)
		}
		if s.Split {
			words.split(t, word)
		} else {
			word(t)
		}
	}, err
}

func newSplit(c component) (preTokenizer, error) {
	var s struct {
		typed
		Pattern  needle
		Behavior string
		Invert   bool
	}
	if err := c.read(&s); err != nil {
		return nil, err
	}
	behavior, ok := behaviors[s.Behavior]
	if !ok {
		return nil, c.unsupported(" with the behavior " + s.Behavior)
	}
	if s.Pattern.String != "" {
		return splitter{findString(s.Pattern.String), behavior, s.Invert}.split, nil
	}
	compiled, err := pattern.Compile(s.Pattern.Regex)
	if err != nil {
		return nil, c.unsupported(" with the regex `" + s.Pattern.Regex + "` (" + err.Error() + ")")
	}
	return splitter{compiled.Find, behavior, s.Invert}.split, nil
}

// behavior is what becomes of a delimiter.
type behavior int

const (
	isolated behavior = iota
	removed
	mergedWithPrevious
	mergedWithNext
	contiguous
)

var behaviors = map[string]behavior{
	"Isolated":           isolated,
	"Removed":            removed,
	"MergedWithPrevious": mergedWithPrevious,
	"MergedWithNext":     mergedWithNext,
	"Contiguous":         contiguous,
}

// joins reports whether two neighbors stay in one word, given which of them are delimiters.
func (b behavior) joins(left, right bool) bool {
	switch b {
	case mergedWithPrevious:
		return !left && right
	case mergedWithNext:
		return left && !right
	case contiguous:
		return left == right
	}
	return false
}

type splitter struct {
	find     func(string) (start, end int) // both are the length if there is no match
	behavior behavior
	invert   bool // the delimiters are what does not match
}

func (s splitter) split(t text, word func(text)) {
	var start, at int // of the word so far
	var delimiter bool
	finish := func() {
		if start < at && (!delimiter || s.behavior != removed) {
			word(t.slice(start, at))
		}
		start = at
	}
	advance := func(size int, isDelimiter bool) {
		if size == 0 {
			return
		}
		if !s.behavior.joins(delimiter, isDelimiter) {
			finish()
		}
		at += size
		delimiter = isDelimiter
	}
	for at < len(t.s) {
		from, to := s.find(t.s[at:])
		advance(from, s.invert)
		advance(to-from, !s.invert)
	}
	finish()
}

func findString(wanted string) func(string) (start, end int) {
	return func(s string) (start, end int) {
		if i := strings.Index(s, wanted); i >= 0 {
			return i, i + len(wanted)
		}
		return len(s), len(s)
	}
}

func findCharacter(wanted func(rune) bool) func(string) (start, end int) {
	return func(s string) (start, end int) {
		for i, r := range s {
			if wanted(r) {
				return i, i + utf8.RuneLen(r)
			}
		}
		return len(s), len(s)
	}
}
