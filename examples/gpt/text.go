package main

import (
	"bytes"
	"fmt"
	"io/fs"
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

// readRows cuts the text at a path into rows of a context and the byte after it.
func readRows(path string) (*torch.Tensor, error) {
	wanted := func(fs.DirEntry) bool { return true }
	if path == "" {
		root, err := goRoot()
		if err != nil {
			return nil, err
		}
		path = filepath.Join(root, "src")
		wanted = isLibrarySource
	}
	text, err := readText(path, wanted)
	if err != nil {
		return nil, fmt.Errorf("reading the text to train on: %w", err)
	}
	if len(text) <= contextSize {
		return nil, fmt.Errorf("%s has %d bytes of text, and training needs more than %d", path, len(text), contextSize)
	}
	return aten.Unfold(torch.FromSlice(text), 0, contextSize+1, contextSize), nil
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

// readText returns a file, or joins a folder's files in the order of their names. In a
// folder it passes over hidden, binary and generated files.
func readText(path string, wanted func(fs.DirEntry) bool) (text []byte, err error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return readFile(path)
	}
	err = fs.WalkDir(os.DirFS(path), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		skip := strings.HasPrefix(entry.Name(), ".") || !wanted(entry)
		if skip && entry.IsDir() {
			return fs.SkipDir
		} else if skip || entry.IsDir() {
			return nil
		}
		file, err := readFile(filepath.Join(path, name))
		if head := file[:min(len(file), 1024)]; !bytes.Contains(head, []byte{0}) && !bytes.Contains(head, []byte("DO NOT EDIT")) {
			text = append(text, file...)
		}
		return err
	})
	return text, err
}

// readFile returns a file's bytes as they are, unless it starts with a byte-order mark: then as UTF-8.
func readFile(path string) ([]byte, error) {
	file, err := os.ReadFile(path)
	if err == nil {
		file, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), file)
	}
	return file, err
}
