package main

import (
	"bytes"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

// readText returns the text at a path, or with none that of Go's standard library.
func readText(path string) ([]byte, error) {
	c := corpus{library: path == ""}
	if c.library {
		root, err := goRoot()
		if err != nil {
			return nil, err
		}
		path = filepath.Join(root, "src")
	}
	if err := c.read(path); err != nil {
		return nil, fmt.Errorf("reading the text to train on: %w", err)
	}
	if len(c.binary) > 0 {
		slog.Warn("passed over files that are not text", "count", len(c.binary), "first", c.binary[0])
	}
	text := c.text
	if len(text) <= contextSize {
		return nil, fmt.Errorf("%s has %d bytes of text, and training needs more than %d", path, len(text), contextSize)
	}
	return text, nil
}

// cutRows cuts a text into rows of a context and the token after it, which start every stride tokens.
func cutRows(text []byte, words *vocabulary, stride int) (*torch.Tensor, error) {
	var tokens *torch.Tensor
	if words.size() > byteTokens {
		tokens = torch.FromSlice(words.encode(text))
	} else {
		tokens = torch.FromSlice(text)
	}
	if tokens.Size(0) <= contextSize {
		return nil, fmt.Errorf("the text has %d tokens, and training needs more than %d", tokens.Size(0), contextSize)
	}
	return aten.Unfold(tokens, 0, contextSize+1, stride), nil
}

func goRoot() (string, error) {
	if root := os.Getenv("GOROOT"); root != "" {
		return root, nil
	}
	out, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return "", fmt.Errorf("finding Go's standard library: %w: give a text file with --data", err)
	}
	return strings.TrimSpace(string(out)), nil
}

func isLibrarySource(entry fs.DirEntry) bool {
	if entry.IsDir() {
		return !slices.Contains([]string{"cmd", "vendor", "testdata", "syscall"}, entry.Name())
	}
	return strings.HasSuffix(entry.Name(), ".go") && !strings.HasSuffix(entry.Name(), "_test.go")
}

// corpus is the text of a file, or of a folder's files in the order of their names.
type corpus struct {
	library bool // it is Go's standard library, of which only the handwritten source is wanted
	text    []byte
	binary  []string        // files that were passed over
	visited map[string]bool // folders, so that links neither repeat one nor go in a circle
}

func (c *corpus) read(path string) (err error) {
	if isFolder(path) {
		c.visited = map[string]bool{}
		return c.addFolder(path)
	}
	c.text, err = readFile(path)
	return err
}

// isFolder follows links.
func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

// addFolder passes over hidden files.
func (c *corpus) addFolder(path string) error {
	target, err := filepath.EvalSymlinks(path)
	if err == nil {
		target, err = filepath.Abs(target)
	}
	if err != nil || c.visited[target] {
		return err
	}
	c.visited[target] = true
	entries, err := os.ReadDir(path)
	for _, entry := range entries {
		name := filepath.Join(path, entry.Name())
		switch {
		case err != nil, strings.HasPrefix(entry.Name(), "."), c.library && !isLibrarySource(entry):
		case isFolder(name):
			err = c.addFolder(name)
		default:
			err = c.addFile(name)
		}
	}
	return err
}

func (c *corpus) addFile(path string) error {
	file, err := readFile(path)
	switch head := file[:min(len(file), 1024)]; {
	case bytes.Contains(head, []byte{0}):
		c.binary = append(c.binary, path)
	case c.library && bytes.Contains(head, []byte("DO NOT EDIT")):
	default:
		c.text = append(c.text, file...)
	}
	return err
}

// readFile returns a file's bytes as they are, unless it starts with a byte-order mark: then as UTF-8.
func readFile(path string) ([]byte, error) {
	file, err := os.ReadFile(path)
	if err == nil {
		file, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), file)
	}
	return file, err
}
