package tokenizer

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/pretrained/tokenizer/internal/pipeline"
)

// A class is one of transformers' tokenizer classes. It keeps the vocabulary, the merges and the
// post-processor of tokenizer.json, and builds the rest anew, so its ids may differ from the file's.
type class struct {
	model   string
	tokens  map[string]string // the default for each role; "" for none
	rebuild func(*pipeline.Spec, *config)
	// framed says that a text goes between cls_token and sep_token, whatever the post-processor.
	framed bool
	// resetsSpecial says that special tokens lose their settings, such as lstrip.
	resetsSpecial bool
}

// asWritten is the class that builds nothing anew.
const asWritten = "PreTrainedTokenizerFast"

var classes = map[string]class{
	"GPT2Tokenizer": {
		model:   "BPE",
		tokens:  map[string]string{"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>", "pad_token": ""},
		rebuild: rebuildGPT2,
	},
	"RobertaTokenizer": {
		model: "BPE",
		tokens: map[string]string{
			"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "</s>",
			"pad_token": "<pad>", "cls_token": "<s>", "mask_token": "<mask>",
		},
		rebuild: rebuildGPT2,
		framed:  true,
	},
	"Qwen2Tokenizer": {
		model:         "BPE",
		tokens:        map[string]string{"eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
		rebuild:       rebuildQwen2,
		resetsSpecial: true,
	},
	"LlamaTokenizer": {
		model:   "BPE",
		tokens:  map[string]string{"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
		rebuild: rebuildLlama,
	},
	"BertTokenizer": {
		model:   "WordPiece",
		tokens:  map[string]string{"unk_token": "[UNK]", "sep_token": "[SEP]", "pad_token": "[PAD]", "cls_token": "[CLS]", "mask_token": "[MASK]"},
		rebuild: rebuildBert,
		framed:  true,
	},
}

// aliases are other names of the same classes.
var aliases = map[string]string{
	"TokenizersBackend":   asWritten,
	"PreTrainedTokenizer": asWritten,
	"BartTokenizer":       "RobertaTokenizer",
	"DistilBertTokenizer": "BertTokenizer",
	"ElectraTokenizer":    "BertTokenizer",
}

// modelTypes lists, for each class, the model types that AutoTokenizer gives it to. The first list is
// complete, since those types ignore the class that their files name.
var modelTypes = map[string]string{
	asWritten: `arctic chameleon chatlm cohere_asr deepseek_ocr deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v4 deepseek_vl
		deepseek_vl_hybrid deepseek_vl_v2 fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2
		granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat hyperclovax_vlm internlm2 internvl_chat jamba janus
		llava llava_next minicpmv minicpmv4_6 minimax_m2 ministral ministral3 mistral mistral3 mixtral modernbert molmo molmo2
		nemotron nvfp4 olmo3 olmo_hybrid opencua openvla phi3 phi3_v phimoe pixtral step3_vl step3p5 vipllava voxtral
		voxtral_realtime`,
	"GPT2Tokenizer":    "gpt2 gpt_bigcode gpt_neo gptj opt phi starcoder2",
	"RobertaTokenizer": "bart longformer roberta",
	"Qwen2Tokenizer":   "qwen2 qwen2_moe qwen3 qwen3_moe",
	"BertTokenizer":    "bert distilbert electra",
}

func canonicalClass(name string) string {
	name = strings.TrimSuffix(name, "Fast")
	return cmp.Or(aliases[name], name)
}

// chooseClass follows AutoTokenizer.
func chooseClass(f files, c *config) (string, error) {
	var model struct {
		Type  string `json:"model_type"`
		Class string `json:"tokenizer_class"`
	}
	if err := f.decode(modelFile, &model); err != nil {
		return "", err
	}
	var usual string
	for name, types := range modelTypes {
		if slices.Contains(strings.Fields(types), model.Type) {
			usual = name
		}
	}
	name := canonicalClass(cmp.Or(c.Class, model.Class, usual))
	switch {
	case strings.HasPrefix(string(c.AutoMap), "[") || strings.Contains(string(c.AutoMap), `"AutoTokenizer"`):
		return "", &pipeline.Unsupported{Part: "the Python code that auto_map names in " + configFile}
	case c.Class != "" && (usual == asWritten || model.Type == "qwen2"):
		return usual, nil
	case name == "" && !slices.Contains([]string{"", "llama", "smollm3"}, model.Type):
		return "", &unknownClass{"the tokenizer class of the model type " + model.Type}
	case name == "" && !f.has(specFile) && f.has(mergesFile):
		return "GPT2Tokenizer", nil
	case name == "" || name == asWritten:
		return asWritten, nil
	case classes[name].rebuild == nil:
		return "", &unknownClass{"the tokenizer class " + name}
	}
	return name, nil
}

type unknownClass struct{ what string }

func (u *unknownClass) Error() string {
	return u.what + " is not implemented: pass tokenizer.AsWritten() to follow tokenizer.json alone, or plug in another with tokenizer.UseEngine"
}

func (*unknownClass) Unwrap() error { return errors.ErrUnsupported }

// apply returns what the class makes of a tokenizer.json.
func (k class) apply(name string, written *pipeline.Spec, c *config) (*pipeline.Spec, error) {
	// transformers goes on, and its ids then mean nothing to the model.
	byteLevel := strings.Contains(string(written.PreTokenizer), `"ByteLevel"`)
	if written.Model.Type != k.model || name == "LlamaTokenizer" && byteLevel {
		return nil, errors.New(specFile + " is of another kind than its class, " + name + ": pass tokenizer.AsWritten() to follow the file")
	}
	spec := &pipeline.Spec{
		Model:         pipeline.Model{Type: k.model, Vocab: written.Model.Vocab, Merges: written.Model.Merges},
		PostProcessor: written.PostProcessor,
	}
	k.rebuild(spec, c)
	return spec, nil
}

func jsonf(format string, values ...any) json.RawMessage { return fmt.Appendf(nil, format, values...) }

func rebuildGPT2(spec *pipeline.Spec, c *config) {
	spec.PreTokenizer = jsonf(`{"type": "ByteLevel", "add_prefix_space": %t}`, *cmp.Or(c.PrefixSpace, new(false)))
	spec.Decoder = jsonf(`{"type": "ByteLevel"}`)
}

func rebuildQwen2(spec *pipeline.Spec, c *config) {
	const words = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
	spec.Normalizer = jsonf(`{"type": "NFC"}`)
	spec.PreTokenizer = jsonf(`{"type": "Sequence", "pretokenizers": [
		{"type": "Split", "pattern": {"Regex": %q}, "behavior": "Isolated"},
		{"type": "ByteLevel", "add_prefix_space": %t, "use_regex": false}]}`, words, *cmp.Or(c.PrefixSpace, new(false)))
	spec.Decoder = jsonf(`{"type": "ByteLevel"}`)
}

func rebuildLlama(spec *pipeline.Spec, c *config) {
	scheme, stripped := "first", 1
	switch {
	case !*cmp.Or(c.PrefixSpace, new(true)):
		scheme, stripped = "never", 0
	case c.Legacy:
		scheme = "always"
	}
	spec.Model.ByteFallback = true
	spec.PreTokenizer = jsonf(`{"type": "Metaspace", "replacement": "▁", "prepend_scheme": %q, "split": false}`, scheme)
	spec.Decoder = jsonf(`{"type": "Sequence", "decoders": [
		{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
		{"type": "ByteFallback"},
		{"type": "Fuse"},
		{"type": "Strip", "content": " ", "start": %d}]}`, stripped)
}

func rebuildBert(spec *pipeline.Spec, c *config) {
	spec.Model.Unknown = new(c.token("unk_token"))
	spec.Model.Prefix = "##"
	spec.Model.LongestWord = 100
	spec.Normalizer = jsonf(`{"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": %t, "strip_accents": %t, "lowercase": %t}`,
		c.Chinese, *cmp.Or(c.StripAccents, &c.Lowercase), c.Lowercase)
	spec.PreTokenizer = jsonf(`{"type": "BertPreTokenizer"}`)
	spec.Decoder = jsonf(`{"type": "WordPiece", "prefix": "##", "cleanup": true}`)
}
