package main

import (
	"bytes"
	"fmt"
	"slices"
)

// plainFunctions picks what a model can learn of Go in a minute: the short functions that use only common words.
// It returns them with a vocabulary of those words.
func plainFunctions(source []byte, tokens int) ([]byte, *vocabulary) {
	functions := shortFunctions(source)
	words := newVocabulary(bytes.Join(functions, nil), tokens)
	if words.size() > byteTokens {
		functions = slices.DeleteFunc(functions, func(f []byte) bool { return !words.covers(f) })
	}
	return bytes.Join(functions, nil), words
}

// shortFunctions returns those functions of formatted Go source that fit in a context, and have no prose in them.
func shortFunctions(source []byte) (kept [][]byte) {
	const maxBytes = 300
	source = bytes.ReplaceAll(source, []byte("\r\n"), []byte("\n"))
	for _, rest := range bytes.Split(source, []byte("\nfunc "))[1:] {
		function, _, closed := bytes.Cut(rest, []byte("\n}\n"))
		signature, _, _ := bytes.Cut(function, []byte("\n"))
		hasProse := bytes.Contains(function, []byte("//")) || bytes.Contains(function, []byte("/*"))
		if closed && bytes.HasSuffix(signature, []byte("{")) && len(function) <= maxBytes && !hasProse {
			kept = append(kept, fmt.Appendf(nil, "func %s\n}\n\n", function))
		}
	}
	return kept
}
