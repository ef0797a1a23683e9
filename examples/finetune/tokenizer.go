package main

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/pkoukk/tiktoken-go"
)

const (
	endOfText = "<|endoftext|>"
	// wordPattern is how GPT-2 cuts text before it merges bytes.
	wordPattern = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
)

// tokenizer is GPT-2's byte-pair encoding, with the vocabulary from a model's folder.
type tokenizer struct {
	bpe *tiktoken.Tiktoken
	end int
}

func loadTokenizer(dir string, vocabSize int) (tokenizer, error) {
	path := filepath.Join(dir, vocabFile)
	data, err := readText(path)
	if err != nil {
		return tokenizer{}, err
	}
	var vocab map[string]int
	if err := json.Unmarshal(data, &vocab); err != nil {
		return tokenizer{}, fmt.Errorf("%s: %w", path, err)
	}
	end, ok := vocab[endOfText]
	if !ok {
		return tokenizer{}, fmt.Errorf("%s is not GPT-2's kind of vocabulary: it has no %s", path, endOfText)
	}
	// GPT-2 numbers its tokens in the order of their merges, which is the rank that tiktoken needs.
	byteOf, ranks := byteAlphabet(), map[string]int{}
	for token, id := range vocab {
		if id < 0 || id >= vocabSize {
			return tokenizer{}, fmt.Errorf("%s has token %d, but the model has only %d", path, id, vocabSize)
		}
		var raw []byte
		for _, letter := range token {
			raw = append(raw, byteOf[letter])
		}
		if id != end {
			ranks[string(raw)] = id
		}
	}
	bpe, err := tiktoken.NewCoreBPE(ranks, map[string]int{endOfText: end}, wordPattern)
	if err != nil {
		return tokenizer{}, fmt.Errorf("%s: %w", path, err)
	}
	return tokenizer{tiktoken.NewTiktoken(bpe, &tiktoken.Encoding{}, nil), end}, nil
}

// byteAlphabet maps the letters of vocab.json to bytes. A visible Latin-1 character stands for
// itself, and the other bytes, in order, got the characters from U+0100 on.
func byteAlphabet() map[rune]byte {
	alphabet, next := map[rune]byte{}, rune(0x100)
	for b := range rune(0x100) {
		if b > ' ' && b <= '~' || b >= '¡' && b != 0xad {
			alphabet[b] = byte(b)
		} else {
			alphabet[next] = byte(b)
			next++
		}
	}
	return alphabet
}

// encode cuts the documents apart itself, since the library would scan the whole text for each one.
func (t tokenizer) encode(text string) (tokens []int) {
	for document := range strings.SplitSeq(text, endOfText) {
		tokens = append(append(tokens, t.bpe.EncodeOrdinary(document)...), t.end)
	}
	return tokens[:len(tokens)-1]
}

func (t tokenizer) decode(tokens []int) string { return t.bpe.Decode(tokens) }
