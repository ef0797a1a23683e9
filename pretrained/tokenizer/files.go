package tokenizer

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/gallop-ml/gallop/internal/storage"
)

const (
	specFile       = "tokenizer.json"
	configFile     = "tokenizer_config.json"
	specialFile    = "special_tokens_map.json"
	addedFile      = "added_tokens.json"
	vocabFile      = "vocab.json"
	mergesFile     = "merges.txt"
	wordsFile      = "vocab.txt"
	templateFile   = "chat_template.jinja"
	templateFolder = "additional_chat_templates"
	modelFile      = "config.json" // the model's, which may imply the class
)

// fileNames are a tokenizer's own files. Those of SentencePiece are only passed on to Save.
var fileNames = []string{
	specFile, configFile, specialFile, addedFile, vocabFile, mergesFile, wordsFile, templateFile,
	"tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
}

// files holds the contents of a tokenizer's files by name, so that Save does not depend on the folder.
type files map[string][]byte

func readFiles(dir string) (files, error) {
	if _, err := os.ReadDir(dir); err != nil {
		return nil, fmt.Errorf("%w: give a model's folder, which package hub can download", err)
	}
	templates, err := fs.Glob(os.DirFS(dir), templateFolder+"/*.jinja")
	if err != nil {
		return nil, err
	}
	all := files{}
	for _, name := range slices.Concat(fileNames, templates, []string{modelFile}) {
		location := filepath.Join(dir, name)
		if _, err := os.Lstat(location); errors.Is(err, fs.ErrNotExist) {
			continue // but a link to nothing, as in a damaged cache, is an error
		}
		if all[name], err = readFile(location); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func readFile(location string) ([]byte, error) {
	data, err := os.ReadFile(location)
	if err != nil || strings.HasSuffix(location, ".model") {
		return data, err
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil || !utf8.Valid(data) {
		return nil, fmt.Errorf("%s is not UTF-8: download it again, or convert it", filepath.Base(location))
	}
	return data, nil
}

func (f files) has(name string) bool {
	_, ok := f[name]
	return ok
}

// text returns a file with its line ends as Python reads them.
func (f files) text(name string) string {
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(f[name]))
}

// decode reads a JSON file, if there is one.
func (f files) decode(name string, target any) error {
	if !f.has(name) {
		return nil
	}
	if err := json.Unmarshal(f[name], target); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// nameClass writes the class into tokenizer_config.json, so that the files need no config.json.
func (f files) nameClass(class string) (err error) {
	var settings map[string]json.RawMessage
	if err := f.decode(configFile, &settings); err != nil {
		return err
	}
	if settings == nil {
		settings = map[string]json.RawMessage{}
	}
	settings["tokenizer_class"] = fmt.Appendf(nil, "%q", class)
	f[configFile], err = json.MarshalIndent(settings, "", "  ")
	return err
}

// Save writes the files that the tokenizer was loaded from to a folder or a URL, where transformers and
// [Load] can read them. It removes another tokenizer's files there, which would otherwise be read with them.
func (t *Tokenizer) Save(ctx context.Context, location string) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("tokenizer: saving to %s: %w", storage.Redact(location), err)
		}
	}()
	folder, err := storage.Open(ctx, location)
	if err != nil {
		return err
	}
	defer folder.Close()
	for _, name := range slices.Sorted(maps.Keys(t.files)) {
		if err := storage.WriteFile(ctx, folder, name, t.files[name]); err != nil {
			return err
		}
	}
	for _, dir := range []string{"", templateFolder} {
		entries, err := folder.List(ctx, dir)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			name := path.Join(dir, entry.Name)
			read := slices.Contains(fileNames, name) || dir != "" && path.Ext(name) == ".jinja"
			if !read || entry.IsDir || t.files.has(name) {
				continue
			}
			if err := folder.Remove(ctx, name); err != nil {
				return err
			}
		}
	}
	return nil
}
