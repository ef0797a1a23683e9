package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func spell(v *vocabulary, text string) (words []string) {
	for _, id := range v.encode([]byte(text)) {
		words = append(words, v.words[id])
	}
	return words
}

func TestTheCommonestWordsGetTokens(t *testing.T) {
	v := newVocabulary([]byte("\n\treturn err\n\treturn errNo\n\treturn nil"), byteTokens+3)
	assert.Equal(t, []string{"\n\t", "return", " err"}, v.words[byteTokens:])
	assert.Equal(t, []string{"\n\t", "return", " err", "o", "r", "N", "o"}, spell(v, "\n\treturn errorNo"))
	assert.Equal(t, byteTokens+1, newVocabulary([]byte("go"), maxTokens).size())
}

func TestAnyBytesAreSpeltWhole(t *testing.T) {
	text := "héllo, 世界\r\n\n\t\x00\xff\xfe  " + strings.Repeat("long", 20)
	for _, size := range []int{byteTokens, 300} {
		assert.Equal(t, text, strings.Join(spell(newVocabulary([]byte(text), size), text), ""))
	}
}

func TestOnlyPlainFunctionsAreKept(t *testing.T) {
	const plain, rare = "func f() {\n\tf()\n}\n\n", "func f() {\n\tzebra()\n}\n\n"
	source := "package p\n\n// f is short.\n" + plain + plain + "func g() { f() }\n\n" + rare +
		"func f() {\n\tf() // again\n}\n\n" + "func f() {\n" + strings.Repeat("\tf()\n", 100) + "}\n"
	for _, saved := range []string{source, strings.ReplaceAll(source, "\n", "\r\n")} {
		text, _ := plainFunctions([]byte(saved), byteTokens)
		assert.Equal(t, plain+plain+rare, string(text))
		text, _ = plainFunctions([]byte(saved), byteTokens+6)
		assert.Equal(t, plain+plain, string(text))
	}
}
