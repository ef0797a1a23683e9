// Package csrc carries the source of Gallop's C++ shim, so that the gallop tool can build it from
// a read-only module cache. It serves Gallop's own packages; programs have no need of it.
package csrc

import (
	"crypto/sha256"
	"embed"
	"encoding/hex"
	"fmt"
	"io/fs"
	"slices"
	"sync"
)

// Sources holds a complete CMake project.
//
//go:embed CMakeLists.txt include src
var Sources embed.FS

// Hash identifies the sources. CMakeLists.txt computes the same value and builds it into the shim.
func Hash() string { return hash() }

var hash = sync.OnceValue(func() string {
	var names []string
	// Reading embedded files cannot fail.
	_ = fs.WalkDir(Sources, ".", func(name string, entry fs.DirEntry, _ error) error {
		if !entry.IsDir() {
			names = append(names, name)
		}
		return nil
	})
	slices.Sort(names)
	var listing []byte
	for _, name := range names {
		text, _ := Sources.ReadFile(name)
		listing = fmt.Appendf(listing, "%s %x\n", name, sha256.Sum256(text))
	}
	sum := sha256.Sum256(listing)
	return hex.EncodeToString(sum[:8])
})
