package tokenizer_test

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/storage"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
)

// tiny returns a tokenizer.json with more keys at its top, and more in its model.
func tiny(top, model string) map[string]string {
	return map[string]string{"tokenizer.json": `{` + top + ` "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"] ` + model + `}}`}
}

func with(files map[string]string, name, content string) map[string]string {
	files = maps.Clone(files)
	files[name] = content
	return files
}

func TestWhatIsNotImplementedIsRefusedByName(t *testing.T) {
	configured := func(config string) map[string]string { return with(tiny("", ""), "tokenizer_config.json", config) }
	for want, files := range map[string]map[string]string{
		"the model Unigram":                         {"tokenizer.json": `{"model": {"type": "Unigram", "vocab": [["a", 0.5]]}}`},
		"the model WordLevel":                       {"tokenizer.json": `{"model": {"vocab": {"a": 0}}}`},
		"a SentencePiece model":                     {"tokenizer.model": "\xff\x00"},
		"BPE with dropout":                          tiny("", `, "dropout": 0.1`),
		"end_of_word_suffix":                        tiny("", `, "end_of_word_suffix": "</w>"`),
		"continuing_subword_prefix":                 tiny("", `, "continuing_subword_prefix": "##"`),
		"the normalizer Precompiled":                tiny(`"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Precompiled"}]},`, ""),
		"the normalizer NFKC":                       tiny(`"normalizer": {"type": "NFKC"},`, ""),
		"a normalizer without a type":               tiny(`"normalizer": {"lowercase": true},`, ""),
		"Replace with the regex ` +`":               tiny(`"normalizer": {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "},`, ""),
		"the pre-tokenizer UnicodeScripts":          tiny(`"pre_tokenizer": {"type": "UnicodeScripts"},`, ""),
		"Digits after ByteLevel":                    tiny(`"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "ByteLevel"}, {"type": "Digits"}]},`, ""),
		"the regex `\\p{Han}+` (it has \\p{Han})":   tiny(`"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "\\p{Han}+"}, "behavior": "Isolated"},`, ""),
		"the post-processor Novel":                  tiny(`"post_processor": {"type": "Novel"},`, ""),
		"without exactly one $A":                    tiny(`"post_processor": {"type": "TemplateProcessing", "single": []},`, ""),
		"the decoder CTC":                           tiny(`"decoder": {"type": "CTC"},`, ""),
		"Strip with a stop":                         tiny(`"decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"}, {"type": "Strip", "content": " ", "stop": 1}]},`, ""),
		`the setting "novel"`:                       tiny("", `, "novel": true`),
		`Digits: the setting "roman"`:               tiny(`"pre_tokenizer": {"type": "Digits", "roman": true},`, ""),
		"the tokenizer class GemmaTokenizer":        configured(`{"tokenizer_class": "GemmaTokenizerFast"}`),
		"auto_map":                                  configured(`{"auto_map": {"AutoTokenizer": ["own.Own", null]}}`),
		"fix_mistral_regex":                         configured(`{"fix_mistral_regex": true}`),
		"fast_tokenizer_files":                      configured(`{"fast_tokenizer_files": ["tokenizer.4.0.json"]}`),
		"tokenizer class of the model type whisper": with(tiny("", ""), "config.json", `{"model_type": "whisper"}`),
	} {
		t.Run(want, func(t *testing.T) {
			tok, err := tokenizer.Load(t.Context(), folder(t, files))
			assert.Nil(t, tok)
			assert.ErrorContains(t, err, want)
			assert.ErrorContains(t, err, "is not implemented")
			assert.ErrorIs(t, err, errors.ErrUnsupported)
			assert.ErrorContains(t, err, "tokenizer.UseEngine")
		})
	}
}

func TestARealUnigramModelIsRefused(t *testing.T) {
	_, err := tokenizer.Load(t.Context(), download(t, "google-t5/t5-small"))
	assert.ErrorContains(t, err, "the model Unigram is not implemented")
}

func TestDamagedFilesAreNamed(t *testing.T) {
	good := tiny("", "")
	byteLevel := tiny(`"pre_tokenizer": {"type": "ByteLevel"},`, "")
	two := map[string]string{"vocab.json": `{"a": 0, "b": 1, "ab": 2}`, "merges.txt": "#version: 0.2\na b\n"}
	for want, files := range map[string]map[string]string{
		"it has no tokenizer.json":                {"vocab.json": "{}"},
		"tokenizer.json: unexpected end":          {"tokenizer.json": good["tokenizer.json"][:30]},
		"Git LFS pointer":                         {"tokenizer.json": "version https://git-lfs.github.com/spec/v1\n"},
		`it has no "model"`:                       {"tokenizer.json": "{}"},
		"tokenizer.json is not UTF-8":             {"tokenizer.json": "{\"\xe9\": 1}"},
		"the vocabulary is empty":                 {"tokenizer.json": `{"model": {"type": "BPE"}}`},
		"is not a pair of tokens":                 tiny("", `, "merges": [["a"]]`),
		`needs "ba", which is not in`:             tiny("", `, "merges": ["b a"]`),
		`the unk_token "?" is not in`:             tiny("", `, "unk_token": "?"`),
		`"a" and "c" both have the id 0`:          tiny("", `, "vocab": {"c": 0}`),
		`the token "c" has the id -1`:             tiny("", `, "vocab": {"c": -1}`),
		"tokenizer_config.json: invalid":          with(good, "tokenizer_config.json", "{,}"),
		"7 is not a token":                        with(good, "tokenizer_config.json", `{"eos_token": 7}`),
		"special_tokens_map.json: unexpected end": with(good, "special_tokens_map.json", ""),
		"config.json: unexpected end":             with(good, "config.json", "{"),
		"merges.txt, line 3":                      with(two, "merges.txt", two["merges.txt"]+"ab\n"),
		"vocab.txt is a Git LFS pointer":          {"vocab.txt": "version https://git-lfs.github.com/spec/v1\n"},
		"in line 3, near":                         with(good, "tokenizer_config.json", "{\n\"legacy\": true,\n}"),
		"merges.txt has no merges":                with(two, "merges.txt", ""),
		"needs its class":                         {"vocab.txt": "[UNK]\na\n"},
		"than its class, BertTokenizer":           with(good, "config.json", `{"model_type": "bert"}`),
		"than its class, LlamaTokenizer":          with(byteLevel, "tokenizer_config.json", `{"tokenizer_class": "LlamaTokenizerFast"}`),
	} {
		t.Run(want, func(t *testing.T) {
			dir := folder(t, files)
			tok, err := tokenizer.Load(t.Context(), dir)
			assert.Nil(t, tok)
			assert.ErrorContains(t, err, "tokenizer: loading "+dir)
			assert.NotErrorIs(t, err, errors.ErrUnsupported)
			assert.ErrorContains(t, err, want)
		})
	}
}

func TestAMissingFolderOrFileIsAnError(t *testing.T) {
	dir := folder(t, tiny("", ""))
	_, err := tokenizer.Load(t.Context(), filepath.Join(dir, "org/name"))
	assert.ErrorIs(t, err, fs.ErrNotExist)
	_, err = tokenizer.Load(t.Context(), filepath.Join(dir, "tokenizer.json"))
	assert.ErrorContains(t, err, "give a model's folder")

	require.NoError(t, os.Symlink("gone", filepath.Join(dir, "tokenizer_config.json")))
	_, err = tokenizer.Load(t.Context(), dir)
	assert.ErrorContains(t, err, "tokenizer_config.json")
}

func TestAnAdaptersFolderIsNamed(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "adapter_config.json"), []byte("{}"), 0o644))
	_, err := tokenizer.Load(t.Context(), dir)
	require.ErrorContains(t, err, "it holds an adapter")
}

func TestFilesFromWindowsGiveTheSameIDs(t *testing.T) {
	const text = "Héllo, wörld's\n[SEP]<|im_end|>"
	for name, files := range map[string]map[string]string{
		"tokenizer.json": with(contents(t, download(t, smolLM2), "tokenizer.json", "tokenizer_config.json"), "chat_template.jinja", "a\n{{ messages[0].content }}\nb"),
		"merges.txt":     contents(t, download(t, gpt2), "vocab.json", "merges.txt"),
		"vocab.txt":      contents(t, download(t, bert), "vocab.txt", "config.json"),
	} {
		t.Run(name, func(t *testing.T) {
			clean := load(t, folder(t, files))
			for name, content := range files {
				files[name] = "\ufeff" + strings.ReplaceAll(content, "\n", "\r\n")
			}
			tok := load(t, folder(t, files))
			assert.Equal(t, encode(t, clean, text), encode(t, tok, text))
			if files["chat_template.jinja"] != "" {
				assert.Equal(t, "a\nHi\nb", render(t, tok, conversation[:1], tokenizer.ChatConfig{}))
			}
		})
	}
}

func TestSettingsMayHoldPythonsInfinity(t *testing.T) {
	files := with(tiny("", ""), "config.json", `{"time_step_limit": [0.0, Infinity]}`)
	tok := load(t, folder(t, with(files, "tokenizer_config.json", `{"model_max_length": Infinity, "eos_token": "b"}`)))
	saved := t.TempDir()
	require.NoError(t, tok.Save(t.Context(), saved))
	for _, tok := range []*tokenizer.Tokenizer{tok, load(t, saved)} {
		end, _ := tok.EOS()
		assert.Equal(t, 1, end)
	}
}

func TestAnEmptyTemplateIsNamed(t *testing.T) {
	_, err := load(t, folder(t, with(tiny("", ""), "chat_template.jinja", ""))).RenderChat(conversation, tokenizer.ChatConfig{})
	assert.ErrorContains(t, err, `chat template "default" is empty`)
}

func TestSaveWritesWhatTransformersLoads(t *testing.T) {
	source := folder(t, contents(t, download(t, smolLM2), "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"))
	tok := load(t, source)
	want := contents(t, source, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
	require.NoError(t, os.RemoveAll(source))

	stale := []string{"chat_template.jinja", "additional_chat_templates/tool_use.jinja", "added_tokens.json"}
	kept := map[string]string{"model.safetensors": "weights", "config.json": `{"model_type": "llama"}`}
	before := maps.Clone(kept)
	for _, name := range stale {
		before[name] = "{}"
	}
	saved := folder(t, before)
	require.NoError(t, tok.Save(t.Context(), saved))

	assert.Equal(t, want, contents(t, saved, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"))
	assert.Equal(t, kept, contents(t, saved, "model.safetensors", "config.json"))
	for _, name := range stale {
		assert.NoFileExists(t, filepath.Join(saved, name))
	}
	py := reference(t, "AutoTokenizer", saved)
	agree(t, tok, py, 200)
	agreeOnChat(t, tok, py, conversation, tokenizer.ChatConfig{}, "")
}

func TestLoadReadsWhatSaveWroteUnderAURL(t *testing.T) {
	root := t.TempDir()
	storage.Register("bucket", func(ctx context.Context, location string) (storage.Folder, error) {
		return storage.Open(ctx, filepath.Join(root, strings.TrimPrefix(location, "bucket://")))
	})
	source := with(tiny("", ""), "additional_chat_templates/default.jinja", "b{{ messages[0].content }}")
	tok := load(t, folder(t, source))
	for _, location := range []string{"bucket://model", "file://" + t.TempDir()} {
		require.NoError(t, tok.Save(t.Context(), location))
		again := load(t, location)
		assert.Equal(t, []int{2, 0}, encode(t, again, "aba"))
		assert.Equal(t, "bHi", render(t, again, conversation[:1], tokenizer.ChatConfig{}))

		_, err := tokenizer.Load(t.Context(), location+"/missing")
		assert.ErrorIs(t, err, fs.ErrNotExist)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		_, err = tokenizer.Load(ctx, location)
		assert.ErrorIs(t, err, context.Canceled)
	}
}

func TestANilOptionIsSkipped(t *testing.T) {
	tok := load(t, folder(t, tiny("", "")), nil)
	assert.Equal(t, []int{2}, encode(t, tok, "ab", nil))
	assert.Equal(t, "ab", decode(t, tok, []int{2}, nil))
}

func TestAFailedSaveSaysWhere(t *testing.T) {
	dir := folder(t, tiny("", ""))
	tok := load(t, dir)
	assert.ErrorContains(t, tok.Save(t.Context(), filepath.Join(dir, "tokenizer.json")), "tokenizer: saving to "+dir)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.ErrorIs(t, tok.Save(ctx, t.TempDir()), context.Canceled)
}

func TestThePackageNeedsNoLibtorch(t *testing.T) {
	dependencies, err := exec.Command("go", "list", "-deps", ".").Output()
	require.NoError(t, err)
	assert.Contains(t, string(dependencies), "gallop/internal/chat")
	assert.NotContains(t, string(dependencies), "gallop/internal/native")
}
