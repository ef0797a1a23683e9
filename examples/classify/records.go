package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"golang.org/x/text/unicode/norm"

	"github.com/gallop-ml/gallop/data"
)

const (
	vocabulary = 1 << 13 // words are hashed to 1 and up, so there is no list of them to keep
	maxWords   = 128
	minRecords = 10
)

var word = regexp.MustCompile(`[\pL\pN]+`)

type record struct{ text, label string }

// readSamples also returns the labels, in the order of their numbers.
func readSamples(path string) (samples data.Slice[sample], labels []string, err error) {
	var records []record
	if path == "" {
		records, err = libraryLines()
	} else {
		records, err = readRecords(path)
	}
	if err != nil {
		return nil, nil, err
	}
	for _, r := range records {
		labels = append(labels, r.label)
	}
	slices.Sort(labels)
	if labels = slices.Compact(labels); len(labels) < 2 || len(records) < minRecords {
		return nil, nil, fmt.Errorf("%s has %d records with %d different labels, and training needs %d with 2", path, len(records), len(labels), minRecords)
	}
	for _, r := range records {
		var s sample
		for _, w := range word.FindAllString(strings.ToLower(norm.NFC.String(r.text)), maxWords) {
			s.Words = append(s.Words, 1+int(crc32.ChecksumIEEE([]byte(w))%(vocabulary-1)))
		}
		if s.Words == nil {
			s.Words = []int{0} // a sequence cannot be empty
		}
		s.Length = len(s.Words)
		s.Label, _ = slices.BinarySearch(labels, r.label)
		samples = append(samples, s)
	}
	return samples, labels, nil
}

// readRecords reads JSON Lines, in UTF-8 or, after a byte-order mark, UTF-16.
func readRecords(path string) (records []record, err error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	file, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), file)
	if err != nil || !utf8.Valid(file) {
		return nil, fmt.Errorf("%s is not UTF-8 or UTF-16 text: convert it, with iconv for example", path)
	}
	for i, line := range bytes.Split(file, []byte("\n")) {
		if len(bytes.TrimSpace(line)) == 0 {
			continue
		}
		r, err := parseRecord(line)
		if err != nil {
			return nil, fmt.Errorf(`%s:%d: %w: each line must be like {"text": "A fine film.", "label": "positive"}`, path, i+1, err)
		}
		records = append(records, r)
	}
	return records, nil
}

func parseRecord(line []byte) (record, error) {
	var fields struct {
		Text  *string
		Label any
	}
	if err := json.Unmarshal(line, &fields); err != nil {
		return record{}, err
	}
	if fields.Text == nil {
		return record{}, errors.New("there is no text")
	}
	switch fields.Label.(type) {
	case string, float64, bool:
		return record{*fields.Text, norm.NFC.String(strings.TrimSpace(fmt.Sprint(fields.Label)))}, nil
	}
	return record{}, errors.New("there is no label that is a string, a number or a bool")
}

// libraryLines labels the longer lines of a few packages, each distinct one once, by their package.
func libraryLines() (records []record, err error) {
	const listing = `{{range .GoFiles}}{{$.ImportPath}} {{$.Dir}}/{{.}}{{"\n"}}{{end}}`
	files, err := exec.Command("go", "list", "-f", listing, "database/sql", "encoding/xml", "math/big", "time").Output()
	if err != nil {
		return nil, fmt.Errorf("finding Go's standard library: %w: give a file with --data", err)
	}
	seen := map[string]bool{}
	for entry := range strings.Lines(string(files)) {
		label, path, _ := strings.Cut(strings.TrimSpace(entry), " ")
		source, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		for line := range strings.Lines(string(source)) {
			if line = strings.TrimSpace(line); len(word.FindAllString(line, 6)) == 6 && !seen[line] {
				seen[line] = true
				records = append(records, record{line, label})
			}
		}
	}
	return records, nil
}
