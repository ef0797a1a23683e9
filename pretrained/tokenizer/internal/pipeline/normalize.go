package pipeline

import (
	"unicode"

	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/chars"
)

type normalizer func(text) text

func newNormalizer(c component) (normalizer, error) {
	switch c.kind {
	case "NFC":
		return normalForm(chars.NFC), c.read(&typed{})
	case "NFD":
		return normalForm(chars.NFD), c.read(&typed{})
	case "Lowercase":
		return func(t text) text { return t.apply(chars.Lower) }, c.read(&typed{})
	case "Prepend":
		var s struct {
			typed
			Prepend string
		}
		err := c.read(&s)
		return func(t text) text { return t.prepend(s.Prepend) }, err
	case "Replace":
		from, to, err := c.replacement()
		return func(t text) text { return t.replace(from, to) }, err
	case "BertNormalizer":
		return newBertNormalizer(c)
	}
	return nil, c.unsupported("")
}

func normalForm(form pass) normalizer {
	return func(t text) text {
		if chars.Inert(t.s) {
			return t
		}
		return t.apply(form)
	}
}

func newBertNormalizer(c component) (normalizer, error) {
	var s struct {
		typed
		Clean        bool  `json:"clean_text"`
		Chinese      bool  `json:"handle_chinese_chars"`
		StripAccents *bool `json:"strip_accents"`
		Lowercase    bool
	}
	if err := c.read(&s); err != nil {
		return nil, err
	}
	if s.StripAccents == nil {
		s.StripAccents = &s.Lowercase
	}
	var passes []pass
	if s.Clean {
		passes = append(passes, remove(chars.Control()), plainSpaces)
	}
	if s.Chinese {
		passes = append(passes, spaceChinese)
	}
	if *s.StripAccents {
		passes = append(passes, chars.NFD, remove(chars.Accents()))
	}
	if s.Lowercase {
		passes = append(passes, chars.Lower)
	}
	return func(t text) text { return t.apply(passes...) }, nil
}

func remove(unwanted chars.Set) pass {
	return func(dst, characters []chars.Char) []chars.Char {
		for _, c := range characters {
			if !unwanted.Has(c.Rune) {
				dst = append(dst, c)
			}
		}
		return dst
	}
}

func plainSpaces(dst, characters []chars.Char) []chars.Char {
	for _, c := range characters {
		if unicode.IsSpace(c.Rune) {
			c.Rune = ' '
		}
		dst = append(dst, c)
	}
	return dst
}

func spaceChinese(dst, characters []chars.Char) []chars.Char {
	chinese := chars.Chinese()
	for _, c := range characters {
		if !chinese.Has(c.Rune) {
			dst = append(dst, c)
			continue
		}
		space := chars.Char{Rune: ' ', Source: c.Source}
		dst = append(dst, space, c, space)
	}
	return dst
}
