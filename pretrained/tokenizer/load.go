package tokenizer

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/tidwall/gjson"

	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/pipeline"
)

// A LoadOption is an optional argument of [Load].
type LoadOption func(*loading)

type loading struct {
	asWritten bool
	plugged   bool
	engine    Engine
}

// AsWritten follows tokenizer.json, as transformers' PreTrainedTokenizerFast does. Without it, as in
// AutoTokenizer, the model's tokenizer class replaces the file's rules for normalizing and splitting text.
func AsWritten() LoadOption { return func(l *loading) { l.asWritten = true } }

// UseEngine has another library encode and decode. The special tokens and the chat template still come
// from the folder.
func UseEngine(engine Engine) LoadOption {
	return func(l *loading) {
		l.plugged = true
		l.engine = engine
	}
}

// Load reads the tokenizer in a model's folder, which is a path or a URL: tokenizer.json, or else vocab.json
// and merges.txt, or else vocab.txt, with the settings in tokenizer_config.json and config.json.
// The error for what is not implemented matches [errors.ErrUnsupported].
func Load(ctx context.Context, location string, options ...LoadOption) (*Tokenizer, error) {
	var l loading
	for _, option := range options {
		if option != nil {
			option(&l)
		}
	}
	t, err := l.load(ctx, location)
	if _, ok := errors.AsType[*pipeline.Unsupported](err); ok {
		err = fmt.Errorf("%w: plug in another tokenizer with tokenizer.UseEngine", err)
	}
	if err != nil {
		return nil, fmt.Errorf("tokenizer: loading %s: %w", storage.Redact(location), err)
	}
	return t, nil
}

func (l loading) load(ctx context.Context, location string) (*Tokenizer, error) {
	f, err := readFiles(ctx, location)
	if err != nil {
		return nil, err
	}
	c, err := readConfig(f)
	if err != nil {
		return nil, err
	}
	t := &Tokenizer{files: f, config: c, templates: readTemplates(f, c)}
	if l.plugged {
		err = t.plugIn(l.engine)
	} else {
		err = t.build(l.asWritten)
	}
	delete(f, modelFile)
	return t, err
}

// build sets the tokenizer up to run by itself.
func (t *Tokenizer) build(followFile bool) error {
	f, c := t.files, t.config
	written, err := readSpec(f)
	if err != nil {
		return err
	}
	name := asWritten
	if !followFile {
		if name, err = chooseClass(f, c); err != nil {
			return err
		}
	}
	k, rebuilt := classes[name]
	spec := written
	switch {
	case c.FixMistral:
		return &pipeline.Unsupported{Part: "fix_mistral_regex in " + configFile}
	case c.Versions != nil:
		return &pipeline.Unsupported{Part: "fast_tokenizer_files in " + configFile}
	case rebuilt:
		c.fillRoles(k.tokens)
		if spec, err = k.apply(name, written, c); err != nil {
			return err
		}
	case !f.has(specFile):
		return fmt.Errorf("a vocabulary without %s needs its class: name it as tokenizer_class in %s", specFile, configFile)
	}
	c.fillRoles(map[string]string{"pad_token": gjson.GetBytes(written.Padding, "pad_token").Str})

	if spec.AddedTokens, err = c.addedTokens(f, spec.AddedTokens, written.AddedTokens); err != nil {
		return err
	}
	if k.resetsSpecial {
		for _, token := range c.specialTokens() {
			spec.AddedTokens = append(spec.AddedTokens, pipeline.AddedToken{Content: token.Content, Special: true})
		}
	}
	if t.pipeline, err = pipeline.New(spec); err != nil {
		return err
	}
	t.special = specialTexts(spec.AddedTokens)
	t.cleanUp = c.CleanUp && (spec.Model.Type != "BPE" || c.CleanUpBPE)
	switch {
	case k.framed:
		t.pipeline.Frame = pipeline.Frame{Before: t.idsOf("cls_token", true), After: t.idsOf("sep_token", true)}
	case !f.has(specFile): // beside that file, transformers ignores these two settings
		t.pipeline.Frame = pipeline.Frame{Before: t.idsOf("bos_token", c.AddBOS), After: t.idsOf("eos_token", c.AddEOS)}
	}
	if canonicalClass(c.Class) != name {
		return f.nameClass(name)
	}
	return nil
}

func (t *Tokenizer) idsOf(role string, wanted bool) []int {
	if id, ok := t.roleID(role); ok && wanted {
		return []int{id}
	}
	return nil
}

// specialTexts returns the text of each special token, once.
func specialTexts(tokens []pipeline.AddedToken) (texts []string) {
	seen := map[string]bool{"": true}
	for _, token := range tokens {
		if token.Special && !seen[token.Content] {
			seen[token.Content] = true
			texts = append(texts, token.Content)
		}
	}
	return texts
}

// readSpec reads tokenizer.json, or as much of it as the older files hold.
func readSpec(f files) (*pipeline.Spec, error) {
	switch {
	case f.has(specFile):
		if !gjson.ValidBytes(f[specFile]) {
			return nil, fmt.Errorf("%w: mend it, or download it again", f.decode(specFile, new(any)))
		}
		spec, err := pipeline.Parse(f[specFile])
		if err != nil {
			return nil, fmt.Errorf("%s: %w", specFile, err)
		}
		return spec, nil
	case f.has(vocabFile) && f.has(mergesFile):
		return readMerges(f)
	case f.has(wordsFile):
		vocab := map[string]int32{}
		var id int32
		for line := range strings.Lines(string(f[wordsFile])) {
			vocab[strings.TrimRightFunc(line, unicode.IsSpace)] = id
			id++
		}
		return &pipeline.Spec{Model: pipeline.Model{Type: "WordPiece", Vocab: vocab}}, nil
	case f.has("tokenizer.model") || f.has("spiece.model") || f.has("sentencepiece.bpe.model"):
		return nil, &pipeline.Unsupported{Part: "a SentencePiece model without " + specFile}
	}
	return nil, fmt.Errorf("it has no %s, nor %s with %s, nor %s: download the model's tokenizer too", specFile, vocabFile, mergesFile, wordsFile)
}

func readMerges(f files) (*pipeline.Spec, error) {
	model := pipeline.Model{Type: "BPE"}
	if err := f.decode(vocabFile, &model.Vocab); err != nil {
		return nil, err
	}
	for i, line := range strings.Split(f.text(mergesFile), "\n") {
		line = strings.TrimRight(line, " ")
		if line == "" || strings.HasPrefix(line, "#version") {
			continue
		}
		merge, err := pipeline.ParseMerge(line)
		if err != nil {
			return nil, fmt.Errorf("%s, line %d: %w", mergesFile, i+1, err)
		}
		model.Merges = append(model.Merges, merge)
	}
	if model.Merges == nil {
		return nil, fmt.Errorf("%s has no merges: download it again", mergesFile)
	}
	return &pipeline.Spec{Model: model}, nil
}
