package pipeline

import "strings"

// A byte-level vocabulary spells each byte as a visible letter. A visible Latin-1 character stands for
// itself, and the other bytes, in order, have the letters from U+0100 on.
var letterOf, byteOf = func() (letters [256]rune, bytes map[rune]byte) {
	bytes = map[rune]byte{}
	spare := rune(0x100)
	for b := range rune(256) {
		letters[b] = b
		if b <= ' ' || 0x7f <= b && b <= 0xa0 || b == 0xad {
			letters[b] = spare
			spare++
		}
		bytes[letters[b]] = byte(b)
	}
	return letters, bytes
}()

func spell(bytes string) string {
	var letters strings.Builder
	for i := range len(bytes) {
		letters.WriteRune(letterOf[bytes[i]])
	}
	return letters.String()
}

// appendBytes undoes spell. A token with other letters, as an added one may be, stands for itself.
func appendBytes(dst []byte, token string) []byte {
	start := len(dst)
	for _, letter := range token {
		b, ok := byteOf[letter]
		if !ok {
			return append(dst[:start], token...)
		}
		dst = append(dst, b)
	}
	return dst
}
