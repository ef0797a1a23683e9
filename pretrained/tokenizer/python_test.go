package tokenizer_test

import (
	"maps"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
)

func TestRealModelsAgreeWithTransformers(t *testing.T) {
	for model, count := range map[string]int{
		smolLM2:                       3000,
		gpt2:                          3000,
		"FacebookAI/roberta-base":     3000,
		bert:                          3000,
		"google-bert/bert-base-cased": 3000,
		"google-bert/bert-base-multilingual-cased": 3000,
		"sentence-transformers/all-MiniLM-L6-v2":   300, // its file asks for truncation and padding
		"dslim/bert-base-NER":                      300, // it has only vocab.txt
	} {
		t.Run(model, func(t *testing.T) {
			dir := download(t, model)
			agree(t, load(t, dir), reference(t, "AutoTokenizer", dir), count)
		})
	}
}

func TestAsWrittenFollowsTheFile(t *testing.T) {
	for _, model := range []string{smolLM2, "sentence-transformers/all-mpnet-base-v2"} {
		t.Run(model, func(t *testing.T) {
			dir := download(t, model)
			tok := load(t, dir, tokenizer.AsWritten())
			agree(t, tok, reference(t, "PreTrainedTokenizerFast", dir), 1000)

			saved := t.TempDir()
			require.NoError(t, tok.Save(t.Context(), saved))
			agree(t, tok, reference(t, "AutoTokenizer", saved), 300)
		})
	}
}

func TestSmolLM2sClassDropsItsRuleForDigits(t *testing.T) {
	dir := download(t, smolLM2)
	assert.NotEqual(t, encode(t, load(t, dir), "a  1"), encode(t, load(t, dir, tokenizer.AsWritten()), "a  1"))
}

func TestGPT2sTwoFilesAreEnough(t *testing.T) {
	whole := download(t, gpt2)
	tok := load(t, folder(t, contents(t, whole, "vocab.json", "merges.txt")))
	agree(t, tok, reference(t, "AutoTokenizer", whole), 300)

	saved := t.TempDir()
	require.NoError(t, tok.Save(t.Context(), saved))
	agree(t, tok, reference(t, "AutoTokenizer", saved), 100)
}

// families starts a session with the names of testdata/families.py, in which f builds its tokenizers.
func families(t testing.TB) *oracle.Session {
	t.Helper()
	return oracle.Run(t, `
		import os, sys
		os.environ["TOKENIZERS_PARALLELISM"] = "false"
		sys.dont_write_bytecode = True
		sys.path.append(os.path.abspath("testdata"))
		from families import *
		f = Families(tuple(texts))
	`, oracle.Vars{"texts": awkwardTexts(2000, nil)})
}

// build returns a folder written by save, with these arguments.
func build(t testing.TB, py *oracle.Session, arguments string) string {
	t.Helper()
	dir := t.TempDir()
	py.Run("save(folder, "+strings.Join(strings.Fields(arguments), " ")+")", oracle.Vars{"folder": dir})
	return dir
}

const (
	llama2  = `f.llama2(), "llama", old=True, tokenizer_class="LlamaTokenizer", legacy=False, add_bos_token=True, **LLAMA2_TOKENS`
	llama3  = `f.llama3(), "llama", old=True, tokenizer_class="PreTrainedTokenizerFast", bos_token="<|begin_of_text|>", eos_token="<|eot_id|>", clean_up_tokenization_spaces=True`
	mistral = `f.mistral(), "mistral", tokenizer_class="LlamaTokenizer", legacy=True, **LLAMA2_TOKENS`
	qwen3   = `f.qwen(), "qwen3", old=True, tokenizer_class="Qwen2Tokenizer", eos_token="<|im_end|>", bos_token=None, unk_token=None, additional_special_tokens=["<|im_start|>"]`
)

func TestFamiliesAgreeWithTransformers(t *testing.T) {
	py := families(t)
	for name, arguments := range map[string]string{"Llama 2": llama2, "Llama 3": llama3, "Mistral": mistral, "Qwen 3": qwen3} {
		t.Run(name, func(t *testing.T) {
			dir := build(t, py, arguments)
			agree(t, load(t, dir), reference(t, "AutoTokenizer", dir), 3000)
		})
	}
}

func TestSettingsAgreeWithTransformers(t *testing.T) {
	py := families(t)
	for name, arguments := range map[string]string{
		"legacy Llama":                    `f.llama2(), "llama", tokenizer_class="LlamaTokenizerFast", legacy=True`,
		"Llama without a prefix":          `f.llama2(), "llama", tokenizer_class="LlamaTokenizer", add_prefix_space=False`,
		"Llama without a class":           `f.llama2(), "llama"`,
		"add_eos_token is ignored":        `f.llama2(), "llama", tokenizer_class="LlamaTokenizer", add_bos_token=False, add_eos_token=True`,
		"no post-processor":               `changed(f.llama2(), post_processor=None), tokenizer_class="LlamaTokenizer", add_bos_token=True`,
		"Mistral with normalizers":        `f.llama2(), "mistral", tokenizer_class="LlamaTokenizer", **LLAMA2_TOKENS`,
		"Metaspace that splits":           `changed(f.mistral("always", True), decoder=decoders.Metaspace())`,
		"Metaspace that never prepends":   `changed(f.mistral("never"), decoder=decoders.Metaspace(prepend_scheme="never"))`,
		"fused unknowns":                  `f.llama2(fallback=range(0xE4))`,
		"single unknowns, no decoder":     `changed(f.llama2(fallback=range(0xE4), fuse_unk=False), decoder=None)`,
		"Llama's class drops unknowns":    `f.llama2(fallback=range(0xE4)), tokenizer_class="LlamaTokenizer"`,
		"Qwen 2 under another's class":    `f.llama3(), "qwen2", tokenizer_class="LlamaTokenizerFast"`,
		"Qwen 3 as written":               `f.llama3(), "qwen3", tokenizer_class="PreTrainedTokenizerFast"`,
		"a prefix space in Qwen":          `f.qwen(), "qwen2", add_prefix_space=True`,
		"a prefix space in GPT-2":         `f.qwen(), "gpt2", add_prefix_space=True`,
		"special tokens always as text":   `f.qwen(), "qwen2", split_special_tokens=True`,
		"odd tokens in Qwen":              `with_odd_tokens(f.qwen()), "qwen2", eos_token="<T31>", pad_token="<T11>", extra_special_tokens=["<T7>"]`,
		"odd tokens in Llama":             `with_odd_tokens(f.llama2()), old=True, tokenizer_class="LlamaTokenizer", pad_token="<T9>"`,
		"odd tokens after Prepend":        `with_odd_tokens(f.llama2()), eos_token="<T3>"`,
		"odd tokens in lower case":        `with_odd_tokens(changed(f.llama3(), normalizer=normalizers.Sequence([normalizers.NFD(), normalizers.Lowercase()])))`,
		"tokens only in the config":       `f.llama3(), pad_token="<pad>", image_token="<image>", extra_special_tokens={"audio_token": "<audio>"}, mask_token={"__type": "AddedToken", "content": "<m>", "lstrip": True}`,
		"the config overrides a token":    `f.llama2(), added_tokens_decoder={"2": {"content": "</s>", "rstrip": True, "normalized": True, "special": False}, "9000": {"content": "<new>"}}`,
		"the config hides the file's own": `f.qwen(), "qwen2", added_tokens_decoder={}`,
		"cleaning up BPE":                 `f.llama3(), clean_up_tokenization_spaces=True, clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output=True`,
		"Replace after Fuse":              `changed(f.llama2(), decoder=decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Replace("▁▁", "_"), decoders.Strip("_", 2, 0)]))`,
	} {
		t.Run(name, func(t *testing.T) {
			dir := build(t, py, arguments)
			agree(t, load(t, dir), reference(t, "AutoTokenizer", dir), 500)
		})
	}
}

func TestOlderFilesAgreeWithTransformers(t *testing.T) {
	words := contents(t, download(t, "google-bert/bert-base-cased"), "vocab.txt", "config.json")
	merges := contents(t, download(t, gpt2), "vocab.json", "merges.txt", "config.json")
	for name, test := range map[string]struct{ base, more map[string]string }{
		"BERT's settings": {words, map[string]string{
			"tokenizer_config.json": `{"do_lower_case": false, "strip_accents": true, "tokenize_chinese_chars": false, "clean_up_tokenization_spaces": true}`,
		}},
		"lower case with accents": {words, map[string]string{
			"tokenizer_config.json": `{"tokenizer_class": "DistilBertTokenizer", "strip_accents": false}`,
			"added_tokens.json":     `{"Éclair": 28996, "[NEW]": 28997}`,
		}},
		"a start and an end token": {merges, map[string]string{
			"tokenizer_config.json":   `{"add_bos_token": true, "add_eos_token": true, "eos_token": "<old>"}`,
			"special_tokens_map.json": `{"eos_token": {"content": "<end>", "lstrip": true}, "pad_token": "<pad>", "additional_special_tokens": ["<x>"]}`,
			"added_tokens.json":       `{"<pad>": 50257, "plain": 50258}`,
		}},
	} {
		t.Run(name, func(t *testing.T) {
			maps.Copy(test.more, test.base)
			dir := folder(t, test.more)
			agree(t, load(t, dir), reference(t, "AutoTokenizer", dir), 500)
		})
	}
}
