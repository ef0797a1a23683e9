package pipeline

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/chars"
)

// AddedToken is text that is found before the rest is cut into words, and is always one token.
type AddedToken struct {
	// ID only orders the tokens. As in Python, one that is not in the vocabulary gets the next free id.
	ID         int    `json:"id"`
	Content    string `json:"content"`
	SingleWord bool   `json:"single_word"` // not found inside a word
	LStrip     bool   `json:"lstrip"`      // takes the spaces on its left
	RStrip     bool   `json:"rstrip"`
	Normalized bool   `json:"normalized"` // found in the normalized text
	Special    bool   `json:"special"`
}

// added holds the added tokens.
type added struct {
	ids             map[string]int32
	tokens          map[int32]AddedToken
	special         map[string]bool
	raw, normalized trie
}

// newAdded adds tokens in order. One may come again with other settings. As in Python's tokenizers, the
// last then holds, except that a special token stays special, and is looked for where it first was.
func newAdded(list []AddedToken, vocab map[string]int32, normalize normalizer) *added {
	a := &added{ids: map[string]int32{}, tokens: map[int32]AddedToken{}, special: map[string]bool{}}
	var special, ordinary []AddedToken
	next := int32(len(vocab))
	for _, token := range list {
		if token.Content == "" {
			continue
		}
		id, ok := a.ids[token.Content]
		if !ok {
			id, ok = vocab[token.Content]
		}
		if !ok {
			id = next
		}
		next = max(next, id+1)
		a.ids[token.Content] = id
		a.tokens[id] = token
		switch {
		case a.special[token.Content]:
		case token.Special:
			a.special[token.Content] = true
			special = append(special, token)
		default:
			ordinary = append(ordinary, token)
		}
	}
	for _, token := range append(special, ordinary...) {
		if token.Normalized {
			a.normalized.insert(normalize(text{s: token.Content}).s, a.ids[token.Content])
		} else {
			a.raw.insert(token.Content, a.ids[token.Content])
		}
	}
	return a
}

// split passes the tokens of among that are in t to found, and the text between them to between.
func (a *added) split(t text, among *trie, keepAsText func(Token) bool, found func(Token), between func(text)) {
	done := 0
	for at := 0; at < len(t.s) && among.root != nil; {
		id, size := among.longestPrefix(t.s[at:])
		if size == 0 {
			at++
			continue
		}
		start, end := at, at+size
		at = end
		token := a.tokens[id]
		if keepAsText != nil && a.special[token.Content] && keepAsText(t.token(id, start, end)) {
			continue
		}
		if token.SingleWord && touchesWord(t.s[:start], t.s[end:]) {
			continue
		}
		// The spaces that a token takes are not part of its place, so a turn's last token ends the turn.
		place := t.token(id, start, end)
		if token.LStrip && done < start {
			start = done + len(strings.TrimRightFunc(t.s[done:start], unicode.IsSpace))
		}
		if token.RStrip {
			end = len(t.s) - len(strings.TrimLeftFunc(t.s[max(end, done):], unicode.IsSpace))
		}
		if done < start {
			between(t.slice(done, start))
		}
		found(place)
		done = end
	}
	if done < len(t.s) {
		between(t.slice(done, len(t.s)))
	}
}

func touchesWord(before, after string) bool {
	left, _ := utf8.DecodeLastRuneInString(before)
	right, _ := utf8.DecodeRuneInString(after)
	return chars.Word().Has(left) || chars.Word().Has(right)
}

// trie finds the longest of many strings. Its first level is an array, since most bytes start none.
type trie struct{ root *[256]*node }

type node struct {
	id       int32
	children map[byte]*node
}

// insert keeps the first id of a string.
func (t *trie) insert(s string, id int32) {
	if s == "" {
		return
	}
	if t.root == nil {
		t.root = new([256]*node)
	}
	if t.root[s[0]] == nil {
		t.root[s[0]] = &node{none, map[byte]*node{}}
	}
	n := t.root[s[0]]
	for _, b := range []byte(s[1:]) {
		if n.children[b] == nil {
			n.children[b] = &node{none, map[byte]*node{}}
		}
		n = n.children[b]
	}
	if n.id == none {
		n.id = id
	}
}

func (t *trie) longestPrefix(s string) (id int32, size int) {
	for i, n := 1, t.root[s[0]]; n != nil; i++ {
		if n.id != none {
			id, size = n.id, i
		}
		if i == len(s) {
			break
		}
		n = n.children[s[i]]
	}
	return id, size
}
