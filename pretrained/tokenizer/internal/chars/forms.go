package chars

import (
	"slices"
	"sync"

	"golang.org/x/text/unicode/norm"
)

// forms is the data of Unicode's canonical normal forms. It comes from package norm, whose algorithm
// would not do: that inserts a joiner after 30 marks, knows newer characters, and keeps no offsets.
type forms struct {
	known         Set // has a decomposition or a combining class
	class         map[rune]uint8
	decomposition map[rune][]rune
	composition   map[[2]rune]rune
	second        Set // may combine with what precedes it
}

var canonical = sync.OnceValue(func() *forms {
	f := &forms{
		known:         normalizable.Set(),
		class:         map[rune]uint8{},
		decomposition: map[rune][]rune{},
		composition:   map[[2]rune]rune{},
	}
	var second Ranges
	for bounds := range slices.Chunk(normalizable, 2) {
		for r := bounds[0]; r <= bounds[1]; r++ {
			parts := []rune(norm.NFD.String(string(r)))
			f.decomposition[r] = parts
			if parts[0] == r {
				f.class[r] = norm.NFD.PropertiesString(string(r)).CCC()
			} else if norm.NFC.String(string(r)) == string(r) {
				last := parts[len(parts)-1]
				base := []rune(norm.NFC.String(string(parts[:len(parts)-1])))
				f.composition[[2]rune{base[0], last}] = r
				second = append(second, last, last)
			}
		}
	}
	f.second = second.Set()
	return f
})

func (f *forms) classOf(r rune) uint8 {
	if !f.known.Has(r) {
		return 0
	}
	return f.class[r]
}

// Inert reports whether text is certainly its own NFC and NFD.
func Inert(text string) bool {
	f := canonical()
	for _, r := range text {
		if f.known.Has(r) || f.second.Has(r) {
			return false
		}
	}
	return true
}

// NFD appends the canonical decomposition of text to dst.
func NFD(dst, text []Char) []Char {
	f := canonical()
	start := len(dst)
	for _, c := range text {
		if !f.known.Has(c.Rune) {
			dst = append(dst, c)
			continue
		}
		for _, part := range f.decomposition[c.Rune] {
			dst = append(dst, Char{part, c.Source})
		}
	}
	for start < len(dst) {
		end := start
		for end < len(dst) && f.classOf(dst[end].Rune) != 0 {
			end++
		}
		if end-start > 1 {
			slices.SortStableFunc(dst[start:end], func(a, b Char) int { return int(f.class[a.Rune]) - int(f.class[b.Rune]) })
		}
		start = end + 1
	}
	return dst
}

// NFC appends the canonical composition of text to dst.
func NFC(dst, text []Char) []Char {
	f := canonical()
	start := len(dst)
	dst = NFD(dst, text)
	composed := dst[:start]
	starter := -1
	var previous uint8
	for _, c := range dst[start:] {
		class := f.classOf(c.Rune)
		if starter >= 0 && f.second.Has(c.Rune) && (starter == len(composed)-1 || previous < class) {
			if both, ok := f.composition[[2]rune{composed[starter].Rune, c.Rune}]; ok {
				composed[starter].Rune = both
				continue
			}
		}
		if class == 0 {
			starter = len(composed)
		}
		previous = class
		composed = append(composed, c)
	}
	return composed
}
