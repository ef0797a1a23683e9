// Command opgen writes the Go operators of packages torch and aten. `go generate ./torch` runs it.
//
// It reads the schemas of the loaded libtorch, and two append-only lists beside it: operators.txt
// fixes each overload's Go name and positional parameters, and everyday.txt picks those that package
// torch has too. An overload that operators.txt lacks is appended with a proposed name, to review.
package main

import (
	"bytes"
	"fmt"
	"go/format"
	"log"
	"os"
	"path/filepath"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
)

func main() {
	log.SetFlags(0)
	if err := run(".."); err != nil {
		log.Fatal("opgen: ", err)
	}
}

func run(root string) error {
	schemas, err := native.Schemas()
	if err != nil {
		return err
	}
	lists := filepath.Join(root, "internal", "opgen")
	operators, err := updateManifest(filepath.Join(lists, "operators.txt"), schemas)
	if err != nil {
		return err
	}
	everyday, err := readEveryday(filepath.Join(lists, "everyday.txt"), operators)
	if err != nil {
		return err
	}
	files := map[string]*source{}
	add := func(pkg, name string, op operator) error {
		path := filepath.Join(root, "torch", strings.TrimPrefix(pkg, "torch"), name+"_gen.go")
		if files[path] == nil {
			files[path] = &source{pkg: pkg}
		}
		return files[path].add(op)
	}
	for _, op := range operators {
		if err := add("aten", family(op), op); err != nil {
			return err
		}
	}
	for _, op := range everyday {
		if err := add("torch", "operators", op); err != nil {
			return err
		}
	}
	table := filepath.Join(root, "torch", "aten", "wrappers_gen_test.go")
	if err := writeIfChanged(table, wrapperTable(operators, everyday)); err != nil {
		return err
	}
	for path, file := range files {
		if err := writeIfChanged(path, file.bytes()); err != nil {
			return err
		}
	}
	return nil
}

// family names the file for an operator of package aten.
func family(op operator) string {
	name := strings.TrimPrefix(op.schema.Name, "aten::")
	if prefix, _, _ := strings.Cut(name, "_"); prefix == "fft" || prefix == "linalg" || prefix == "special" {
		return prefix
	}
	return "operators_" + name[:1]
}

func writeIfChanged(path string, text []byte) error {
	text, err := format.Source(text)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, text) {
		return nil
	}
	return os.WriteFile(path, text, 0o644)
}
