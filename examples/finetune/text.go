package main

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"slices"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/gallop-ml/gallop/pretrained/tokenizer"
)

// readText returns a file as UTF-8 with plain newlines, which is what GPT-2 learned from.
func readText(path string) ([]byte, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	if err != nil || !utf8.Valid(text) || bytes.IndexByte(text, 0) >= 0 {
		return nil, fmt.Errorf("%s is not UTF-8 text, nor UTF-16 with a byte-order mark: convert it, with iconv for example", path)
	}
	return bytes.ReplaceAll(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n")), nil
}

// wordEnd finds a place where GPT-2 always starts a new token: white space after a word or punctuation.
var wordEnd = regexp.MustCompile(`[\pL\pN\pP>][ \n]`)

// pieceSize is about how much text is encoded at once, since the tokenizer limits one text's size.
var pieceSize = 16 << 20

// encode returns the tokens of a text of any size, all of which the model has.
func encode(codec *tokenizer.Tokenizer, text string, vocabSize int) (tokens []int, err error) {
	for text != "" {
		end := len(text)
		if found := wordEnd.FindStringIndex(text[min(pieceSize, end):]); found != nil {
			end = pieceSize + found[1] - 1
		}
		piece, err := codec.Encode(text[:end], tokenizer.NoSpecialTokens())
		if err != nil {
			return nil, err
		}
		tokens = append(tokens, piece...)
		text = text[end:]
	}
	if len(tokens) > 0 && slices.Max(tokens) >= vocabSize {
		return nil, fmt.Errorf("the text has token %d, but the model has only %d: use the model's own tokenizer files", slices.Max(tokens), vocabSize)
	}
	return tokens, nil
}
