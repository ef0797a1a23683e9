// Package pattern matches the regular expressions that tokenizers split text with, as Oniguruma does.
//
// Package regexp has no lookahead, which nearly all of them use. A general backtracking library has
// other Unicode tables, and would accept syntax that means something else in Oniguruma. This package
// takes only alternatives, optional groups, lookahead, and repeats of one character.
package pattern

import (
	"errors"
	"math"
	"regexp/syntax"
	"slices"
	"unicode"
	"unicode/utf8"

	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/chars"
)

// Pattern is a compiled expression that never matches empty text.
type Pattern struct{ first *step }

// step is a choice, a lookahead or a run of characters. A nil step is the end of a match.
type step struct {
	choices []*step // each leads to the end by itself

	ahead  *step
	negate bool

	set      chars.Set
	min, max int

	next *step
}

// Compile reads an expression in Oniguruma's syntax. Its error names what is not implemented.
func Compile(source string) (*Pattern, error) {
	translated, err := translate(source)
	if err != nil {
		return nil, err
	}
	tree, err := syntax.Parse(translated, syntax.Perl)
	if err != nil {
		if invalid, ok := errors.AsType[*syntax.Error](err); ok {
			return nil, errors.New(invalid.Code.String()) // the rest quotes the translation
		}
		return nil, err
	}
	first, err := compile(tree, nil)
	if err != nil {
		return nil, err
	}
	if first.mayBeEmpty() {
		return nil, errors.New("it can match no characters")
	}
	return &Pattern{first}, nil
}

// compile returns the steps that match tree and then go on to next.
func compile(tree *syntax.Regexp, next *step) (_ *step, err error) {
	if set, ok := oneCharacter(tree); ok {
		return &step{set: set, min: 1, max: 1, next: next}, nil
	}
	switch tree.Op {
	case syntax.OpEmptyMatch:
		return next, nil
	case syntax.OpLiteral:
		for _, r := range slices.Backward(tree.Rune) {
			next = &step{set: spellings(r, tree.Flags), min: 1, max: 1, next: next}
		}
		return next, nil
	case syntax.OpConcat:
		for _, part := range slices.Backward(tree.Sub) {
			if next, err = compile(part, next); err != nil {
				return nil, err
			}
		}
		return next, nil
	case syntax.OpAlternate:
		choices := make([]*step, len(tree.Sub))
		for i, choice := range tree.Sub {
			if choices[i], err = compile(choice, next); err != nil {
				return nil, err
			}
		}
		return &step{choices: choices}, nil
	case syntax.OpCapture:
		if tree.Name == "" {
			return compile(tree.Sub[0], next)
		}
		ahead, err := compile(tree.Sub[0], nil)
		return &step{ahead: &step{choices: []*step{ahead}}, negate: tree.Name == notFollowedBy, next: next}, err
	case syntax.OpQuest, syntax.OpStar, syntax.OpPlus, syntax.OpRepeat:
		return compileRepeat(tree, next)
	}
	return nil, errors.New("it has " + tree.Op.String())
}

func compileRepeat(tree *syntax.Regexp, next *step) (*step, error) {
	if tree.Flags&syntax.NonGreedy != 0 {
		return nil, errors.New("it has a lazy repeat")
	}
	set, ok := oneCharacter(tree.Sub[0])
	if !ok && tree.Op == syntax.OpQuest {
		with, err := compile(tree.Sub[0], next)
		return &step{choices: []*step{with, next}}, err
	}
	if !ok {
		return nil, errors.New("it has a repeated group")
	}
	run := &step{set: set, min: tree.Min, max: math.MaxInt, next: next}
	switch {
	case tree.Op == syntax.OpQuest:
		run.max = 1
	case tree.Op == syntax.OpPlus:
		run.min = 1
	case tree.Op == syntax.OpRepeat && tree.Max >= 0:
		run.max = tree.Max
	}
	return run, nil
}

func oneCharacter(tree *syntax.Regexp) (chars.Set, bool) {
	switch {
	case tree.Op == syntax.OpCharClass:
		return chars.Ranges(tree.Rune).Set(), true
	case tree.Op == syntax.OpAnyChar:
		return chars.Ranges{0, unicode.MaxRune}.Set(), true
	case tree.Op == syntax.OpAnyCharNotNL:
		return chars.Ranges{'\n', '\n'}.Complement().Set(), true
	case tree.Op == syntax.OpLiteral && len(tree.Rune) == 1:
		return spellings(tree.Rune[0], tree.Flags), true
	}
	return nil, false
}

func spellings(r rune, flags syntax.Flags) chars.Set {
	all := chars.Ranges{r, r}
	if flags&syntax.FoldCase != 0 {
		for other := unicode.SimpleFold(r); other != r; other = unicode.SimpleFold(other) {
			all = append(all, other, other)
		}
	}
	return all.Set()
}

func (s *step) mayBeEmpty() bool {
	switch {
	case s == nil:
		return true
	case s.choices != nil:
		return slices.ContainsFunc(s.choices, (*step).mayBeEmpty)
	}
	return s.min == 0 && s.next.mayBeEmpty()
}

// Find returns the first match in text, which must be valid UTF-8. With none, both are len(text).
func (p *Pattern) Find(text string) (start, end int) {
	for start := range text {
		if end := p.first.match(text, start); end >= 0 {
			return start, end
		}
	}
	return len(text), len(text)
}

// match returns where a match from text[at] ends, or -1.
func (s *step) match(text string, at int) int {
	switch {
	case s == nil:
		return at
	case s.choices != nil:
		for _, choice := range s.choices {
			if end := choice.match(text, at); end >= 0 {
				return end
			}
		}
		return -1
	case s.ahead != nil:
		if (s.ahead.match(text, at) >= 0) == s.negate {
			return -1
		}
		return s.next.match(text, at)
	}
	count := 0
	for ; count < s.max && at < len(text); count++ {
		r, size := utf8.DecodeRuneInString(text[at:])
		if !s.set.Has(r) {
			break
		}
		at += size
	}
	for ; count >= s.min; count-- {
		if end := s.next.match(text, at); end >= 0 {
			return end
		}
		_, size := utf8.DecodeLastRuneInString(text[:at])
		at -= size
	}
	return -1
}
