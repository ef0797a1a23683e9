package pattern

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// Package pipeline compares what is accepted with Python.
func TestWhatMightMatchDifferentlyIsRefused(t *testing.T) {
	for source, want := range map[string]string{
		`\w+`:         `it has \w`,
		`a\b`:         `it has \b`,
		`\x41`:        `it has \x`,
		`(a)\1`:       `it has \1`,
		`\p{Han}`:     `it has \p{Han}`,
		`\p{^L}`:      `it has \p`,
		`\s+$`:        `it has $`,
		`^a`:          `it has ^`,
		`(?<=a)b`:     `it has (?<`,
		`(?>a)`:       `it has (?>`,
		`(?i)a`:       `it has (?i`,
		`(?i:[a-z])`:  `it has (?i`,
		`(?i:'st)`:    `it has (?i:'st)`,
		`[a[b]]`:      `it has [`,
		`[[:alpha:]]`: `it has [`,
		`[]a]`:        `it has []`,
		`[a&&b]`:      `it has &&`,
		`[(?i:a)]`:    `it has (?i:a)`,
		`[\s-a]`:      `it has \s-`,
		`[a-\s]`:      `it has -\s`,
		`a{,3}`:       `it has {,`,
		`a{1,3}+`:     `it has }+`,
		`a{2}?`:       `it has }?`,
		`a++`:         "nested repetition",
		`a+?`:         "a lazy repeat",
		`(ab)+`:       "a repeated group",
		`a|b*`:        "no characters",
		`(?=a)`:       "no characters",
		``:            "no characters",
		`(a`:          "missing closing )",
		`a\`:          `it has \`,
	} {
		_, err := Compile(source)
		assert.ErrorContains(t, err, want, source)
	}
}
