package tokenizer

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/gallop-ml/gallop/internal/modeldir/pyjson"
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

// fileLimit keeps a wrong file from taking all the memory. The largest real ones have tens of MiB.
const fileLimit = 1 << 30

func readFiles(ctx context.Context, location string) (files, error) {
	folder, err := storage.Open(ctx, location)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	present, err := namesIn(ctx, folder, location, "")
	if err != nil {
		return nil, fmt.Errorf("%w: give a model's folder, which package hub can download", err)
	}
	if slices.Contains(present, templateFolder) {
		templates, err := namesIn(ctx, folder, location, templateFolder)
		if err != nil {
			return nil, err
		}
		present = append(present, templates...)
	}
	if slices.Contains(present, "adapter_config.json") && !slices.ContainsFunc(present, isOwnFile) {
		return nil, errors.New("it holds an adapter, and no tokenizer: load the base model's, and give this folder to lora.Load")
	}
	all := files{}
	for _, name := range present {
		if !isOwnFile(name) && name != modelFile {
			continue
		}
		if all[name], err = readFile(ctx, folder, name); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func isOwnFile(name string) bool {
	return slices.Contains(fileNames, name) || path.Dir(name) == templateFolder && path.Ext(name) == ".jinja"
}

// namesIn returns the paths, within the folder at location, of all that is directly in dir.
func namesIn(ctx context.Context, folder storage.Folder, location, dir string) (names []string, err error) {
	// A Folder does not list a link to nothing, which in a damaged cache must be an error.
	if _, local := storage.LocalPath(location); local {
		entries, err := os.ReadDir(folder.Location(dir))
		for _, entry := range entries {
			names = append(names, path.Join(dir, entry.Name()))
		}
		return names, err
	}
	entries, err := folder.List(ctx, dir)
	if err == nil && dir == "" && len(entries) == 0 { // a bucket has no other sign of a missing folder
		return nil, fs.ErrNotExist
	}
	for _, entry := range entries {
		names = append(names, path.Join(dir, entry.Name))
	}
	return names, err
}

func readFile(ctx context.Context, folder storage.Folder, name string) ([]byte, error) {
	data, err := storage.ReadFile(ctx, folder, name, fileLimit)
	if err != nil || strings.HasSuffix(name, ".model") {
		return data, err
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil || !utf8.Valid(data) {
		return nil, fmt.Errorf("%s is not UTF-8: download it again, or convert it", path.Base(name))
	}
	if bytes.HasPrefix(data, []byte("version https://git-lfs")) {
		return nil, fmt.Errorf(`%s is a Git LFS pointer: run "git lfs pull" in its repository`, path.Base(name))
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
	text, err := pyjson.Standard(f[name])
	if err == nil {
		err = json.Unmarshal(text, target)
	}
	if err != nil {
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
			if !isOwnFile(name) || entry.IsDir || t.files.has(name) {
				continue
			}
			if err := folder.Remove(ctx, name); err != nil {
				return err
			}
		}
	}
	return nil
}
