package pipeline

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"
)

// Spec is the content of tokenizer.json.
type Spec struct {
	Version       string          `json:"version"`
	AddedTokens   []AddedToken    `json:"added_tokens"`
	Normalizer    json.RawMessage `json:"normalizer"`
	PreTokenizer  json.RawMessage `json:"pre_tokenizer"`
	Model         Model           `json:"model"`
	PostProcessor json.RawMessage `json:"post_processor"`
	Decoder       json.RawMessage `json:"decoder"`
	// transformers turns these two off unless a call asks for them.
	Truncation json.RawMessage `json:"truncation"`
	Padding    json.RawMessage `json:"padding"`
}

// Model is the vocabulary, and how a word is cut into its tokens.
type Model struct {
	Type   string           `json:"type"`
	Vocab  map[string]int32 `json:"vocab"`
	Merges []Merge          `json:"merges"`

	Unknown      *string `json:"unk_token"`
	Prefix       string  `json:"continuing_subword_prefix"`
	Suffix       string  `json:"end_of_word_suffix"`
	Dropout      float64 `json:"dropout"`
	FuseUnknown  bool    `json:"fuse_unk"`
	ByteFallback bool    `json:"byte_fallback"`
	IgnoreMerges bool    `json:"ignore_merges"`
	LongestWord  int     `json:"max_input_chars_per_word"`
}

// Parse reads tokenizer.json.
func Parse(data []byte) (*Spec, error) {
	// Old files name no type, which then shows in the fields.
	model := gjson.GetBytes(data, "model")
	kind := model.Get("type").Str
	switch {
	case kind != "" || !model.IsObject():
	case model.Get("merges").Exists():
		kind = "BPE"
	case model.Get("max_input_chars_per_word").Exists():
		kind = "WordPiece"
	case model.Get("vocab").IsArray():
		kind = "Unigram"
	default:
		kind = "WordLevel"
	}
	if kind != "" && kind != "BPE" && kind != "WordPiece" {
		return nil, &Unsupported{"the model " + kind}
	}
	var spec Spec
	if err := settings(data, &spec); err != nil {
		return nil, err
	}
	if kind == "" {
		return nil, fmt.Errorf("it has no %q", "model")
	}
	spec.Model.Type = kind
	return &spec, nil
}

// Unsupported is the error for a part of a tokenizer that is not implemented.
type Unsupported struct{ Part string }

func (u *Unsupported) Error() string { return u.Part + " is not implemented" }

func (*Unsupported) Unwrap() error { return errors.ErrUnsupported }

// settings decodes JSON, and refuses a key that target lacks, since it might change the ids.
func settings(data []byte, target any) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(target)
	if err == nil {
		return nil
	}
	if key, ok := strings.CutPrefix(err.Error(), "json: unknown field "); ok {
		return &Unsupported{"the setting " + key}
	}
	return err
}

// component is one normalizer, pre-tokenizer, post-processor or decoder.
type component struct {
	role, kind string
	fields     gjson.Result
}

// components flattens a Sequence, whose members are under key, into a list.
func components(role, key string, fields gjson.Result) (all []component) {
	switch kind := fields.Get("type").Str; {
	case fields.Type == gjson.Null:
	case kind == "Sequence":
		for _, member := range fields.Get(key).Array() {
			all = append(all, components(role, key, member)...)
		}
	default:
		all = append(all, component{role, kind, fields})
	}
	return all
}

// typed is part of each component's settings.
type typed struct {
	Type string `json:"type"`
}

func (c component) read(target any) error {
	if err := settings([]byte(c.fields.Raw), target); err != nil {
		return fmt.Errorf("the %s %s: %w", c.role, c.kind, err)
	}
	return nil
}

// unsupported refuses the component, or with a detail such as " with a regex", one use of it.
func (c component) unsupported(detail string) error {
	if c.kind == "" {
		return &Unsupported{"a " + c.role + " without a type"}
	}
	return &Unsupported{"the " + c.role + " " + c.kind + detail}
}

// needle is what Replace and Split look for.
type needle struct{ String, Regex string }

// replacement reads a Replace, which is both a normalizer and a decoder.
func (c component) replacement() (from, to string, err error) {
	var s struct {
		typed
		Pattern needle
		Content string
	}
	if err := c.read(&s); err != nil {
		return "", "", err
	}
	if s.Pattern.String == "" {
		return "", "", c.unsupported(" with the regex `" + s.Pattern.Regex + "`")
	}
	return s.Pattern.String, s.Content, nil
}

// metaspace is the settings of Metaspace, which is both a pre-tokenizer and a decoder.
type metaspace struct {
	typed
	Replacement    string
	Scheme         string `json:"prepend_scheme"`
	Split          bool
	AddPrefixSpace bool   `json:"add_prefix_space"` // the older form of Scheme
	Repeated       string `json:"str_rep"`          // Replacement again, in old files
}

func (c component) metaspace() (metaspace, error) {
	s := metaspace{Scheme: "always", Split: true, AddPrefixSpace: true}
	if err := c.read(&s); err != nil {
		return s, err
	}
	if !s.AddPrefixSpace {
		s.Scheme = "never"
	}
	if s.Scheme != "always" && s.Scheme != "first" && s.Scheme != "never" {
		return s, c.unsupported(" with the prepend_scheme " + s.Scheme)
	}
	if len([]rune(s.Replacement)) != 1 {
		return s, c.unsupported(fmt.Sprintf(" with the replacement %q", s.Replacement))
	}
	return s, nil
}

// byteLevel is the settings of ByteLevel, which is a pre-tokenizer, a post-processor and a decoder.
type byteLevel struct {
	typed
	AddPrefixSpace bool `json:"add_prefix_space"`
	TrimOffsets    bool `json:"trim_offsets"`
	UseRegex       bool `json:"use_regex"`
}
