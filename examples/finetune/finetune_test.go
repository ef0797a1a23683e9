package main

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/hub"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

const realModel = "distilbert/distilgpt2"

// TestMain lets the test binary stand for the program, also when that starts its own ranks.
func TestMain(m *testing.M) {
	if os.Getenv("FINETUNE_TEST_MAIN") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func finetune(args ...string) (stdout, stderr string, err error) {
	var out, messages bytes.Buffer
	cmd := exec.Command(os.Args[0], args...)
	cmd.Env = append(os.Environ(), "FINETUNE_TEST_MAIN=1")
	cmd.Stdout, cmd.Stderr = &out, &messages
	err = cmd.Run()
	return out.String(), messages.String(), err
}

// pretrained downloads the real model, once for each machine.
func pretrained(t *testing.T) (string, config, *tokenizer.Tokenizer) {
	t.Helper()
	dir, err := hub.Model(t.Context(), realModel, hub.Config{})
	require.NoError(t, err)
	c, err := loadConfig(dir)
	require.NoError(t, err)
	codec, err := tokenizer.Load(t.Context(), dir)
	require.NoError(t, err)
	return dir, c, codec
}

func writeFile(t *testing.T, path, text string) string {
	t.Helper()
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

const importTransformers = `
import transformers
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
`

func TestTokensAreThoseOfTransformers(t *testing.T) {
	dir, c, codec := pretrained(t)
	source, err := os.ReadFile("main.go")
	require.NoError(t, err)
	texts := []string{
		string(source), "Hello, world!", " ", "   leading and trailing   ", "a\r\n\r\n\tb\n\n\n c\v\f", "I'm sure it's THEY'RE, y'all'd've ''s",
		"1234567890 3.14e-10 ½ ² Ⅷ ٣", "naïve cafe\u0301 İstanbul ß", "日本語のテキスト、한국어 中文", "العربية עברית हिन्दी ไทย",
		"👩‍👩‍👧 🇫🇷 🫠", "no\u00a0break\u2003em\u200bzero\u0085next\u2028line\u180e\ufeff\ufffd", "\x00\x01\x1c\x1f\x7f",
		"one<|endoftext|>two <|endoftext|> <|endoftext|><|endof", strings.Repeat("=", 300) + strings.Repeat(" ", 70) + strings.Repeat("ab", 200),
	}
	random, letters := rand.New(rand.NewPCG(1, 2)), []rune(strings.Join(texts[1:len(texts)-1], ""))
	for range 500 {
		var text strings.Builder
		for range 10 {
			at := random.IntN(len(letters) - 4)
			text.WriteString(string(letters[at : at+1+random.IntN(4)]))
		}
		texts = append(texts, text.String())
	}
	var want [][]int
	oracle.Run(t, importTransformers, oracle.Vars{"dir": dir, "texts": texts}).
		Decode(`transformers.AutoTokenizer.from_pretrained(dir)(texts)["input_ids"]`, &want)
	older, err := tokenizer.Load(t.Context(), linkFiles(t, dir, configFile, "vocab.json", "merges.txt"))
	require.NoError(t, err)
	defer func(size int) { pieceSize = size }(pieceSize)
	for _, pieceSize = range []int{pieceSize, 1, 7} {
		for _, codec := range []*tokenizer.Tokenizer{codec, older} {
			for i, text := range texts {
				tokens, err := encode(codec, text, c.VocabSize)
				require.NoError(t, err)
				assert.Equal(t, want[i], tokens, "%q", text)
				decoded, err := codec.Decode(want[i])
				require.NoError(t, err)
				assert.Equal(t, text, decoded)
			}
		}
	}
}

// linkFiles returns a folder with only some of a model's files.
func linkFiles(t *testing.T, dir string, names ...string) string {
	t.Helper()
	some := t.TempDir()
	for _, name := range names {
		require.NoError(t, os.Symlink(filepath.Join(dir, name), filepath.Join(some, name)))
	}
	return some
}

func TestAFolderWithEitherKindOfTokenizerFiles(t *testing.T) {
	dir, _, _ := pretrained(t)
	tiny := t.TempDir()
	oracle.Run(t, importTransformers+`
transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)).save_pretrained(tiny)`, oracle.Vars{"tiny": tiny})
	text := writeFile(t, filepath.Join(t.TempDir(), "text"), "Only a few words.")
	for _, names := range [][]string{{"vocab.json", "merges.txt"}, {"tokenizer.json"}} {
		model, out := linkFiles(t, dir, names...), t.TempDir()
		require.NoError(t, os.CopyFS(model, os.DirFS(tiny)))
		stdout, stderr, err := finetune("--model", model, "--data", text, "--context", "2", "--steps", "1", "--export", out, "--prompt", "Only a")
		require.NoError(t, err, stderr)
		assert.Contains(t, stdout, "Only a")
		var tokens [][]int
		oracle.Run(t, importTransformers, oracle.Vars{"dirs": []string{dir, out}}).
			Decode(`[transformers.AutoTokenizer.from_pretrained(d)("Only a<|endoftext|>")["input_ids"] for d in dirs]`, &tokens)
		assert.Equal(t, tokens[0], tokens[1])
	}
}

// compare requires the same logits from Go and from transformers for the model in a folder, and
// returns the loss that transformers finds.
func compare(t *testing.T, dir string, c config, tokens *torch.Tensor) (loss float64) {
	py := oracle.Run(t, importTransformers+`
model, report = transformers.AutoModelForCausalLM.from_pretrained(dir, output_loading_info=True)
assert not any(report.values()), report
with torch.no_grad():
	out = model(tokens, labels=tokens)
del model`, oracle.Vars{"dir": dir, "tokens": tokens})
	torch.Scope(func() {
		model, err := loadModel(t.Context(), dir, c)
		require.NoError(t, err)
		nn.Eval(model)
		want := py.Tensor("out.logits")
		var got *torch.Tensor
		torch.NoGrad(func() { got = model.Forward(tokens) })
		require.Equal(t, want.Shape(), got.Shape())
		relative := got.Sub(want).Abs().Max().Item() / want.Abs().Max().Item()
		py.Decode("out.loss.item()", &loss)
		t.Logf("the logits differ by %.2g of the largest, and the loss is %.3f", relative, loss)
		assert.LessOrEqual(t, relative, 1e-4)
	})
	return loss
}

func TestSlowFineTuneOnTwoRanksAndExport(t *testing.T) {
	for _, strategy := range []string{"ddp", "fsdp"} {
		t.Run(strategy, func(t *testing.T) { fineTuneAndExport(t, strategy) })
	}
}

func fineTuneAndExport(t *testing.T, strategy string) {
	dir, c, codec := pretrained(t)
	text := strings.Repeat("The ferry to Skarvik leaves at dawn, and carries lanterns, goats and one piano. "+
		"Its captain, Odile, counts the goats twice and never counts the piano.\n", 4)
	ids, err := encode(codec, text, c.VocabSize)
	require.NoError(t, err)
	tokens := torch.FromSlice(ids[:48], 2, 24)
	before := compare(t, dir, c, tokens)

	out := filepath.Join(t.TempDir(), "out")
	stdout, stderr, err := finetune("--data", writeFile(t, filepath.Join(t.TempDir(), "text"), text), "--export", out,
		"--strategy", strategy, "--ranks", "2", "--steps", "5", "--batch-size", "1", "--context", "24", "--lr", "2e-4", "--prompt", "The ferry to")
	require.NoError(t, err, stderr)
	stdout = regexp.MustCompile(`\[Gloo\].*\n`).ReplaceAllString(stdout, "") // libtorch 2.10's greeting
	t.Log(stdout)
	lines := strings.Split(strings.TrimSpace(stdout), "\n")
	var result summary
	require.NoError(t, json.Unmarshal([]byte(lines[len(lines)-1]), &result))
	assert.Equal(t, []int{2, 5}, []int{result.Ranks, result.Steps})
	assert.Less(t, result.Loss, result.FirstLoss)
	assert.Less(t, compare(t, out, c, tokens), before-1)

	var want string
	oracle.Run(t, importTransformers+`
codec = transformers.AutoTokenizer.from_pretrained(out)
model = transformers.AutoModelForCausalLM.from_pretrained(out)
tokens = model.generate(**codec("The ferry to", return_tensors="pt"), max_new_tokens=24, do_sample=False, eos_token_id=None)`,
		oracle.Vars{"out": out}).Decode("codec.decode(tokens[0])", &want)
	assert.Equal(t, want+"\n"+lines[len(lines)-1]+"\n", stdout)
}

func TestBadInput(t *testing.T) {
	dir, _, _ := pretrained(t)
	temp := t.TempDir()
	text := writeFile(t, filepath.Join(temp, "text"), "Only a few words.")
	writeFile(t, filepath.Join(temp, configFile), `{"model_type": "llama"}`)
	small := linkFiles(t, dir, "vocab.json", "merges.txt")
	writeFile(t, filepath.Join(small, configFile), `{"model_type": "gpt2", "vocab_size": 100}`)
	for want, args := range map[string][]string{
		"name a text file":        {"--data", ""},
		"at least 1":              {"--steps", "0"},
		"not UTF-8":               {"--data", writeFile(t, filepath.Join(temp, "latin1"), "caf\xe9")},
		"has 5 tokens":            {},
		"only 1024 positions":     {"--context", "2000"},
		"neither a folder nor":    {"--model", "./no/such/folder"},
		`type is "llama"`:         {"--model", temp},
		"the model has only 100":  {"--model", small},
		"--prompt: ":              {"--prompt", "caf\xe9"},
		"not a directory":         {"--context", "2", "--export", text},
		"would replace the model": {"--context", "2", "--export", dir},
	} {
		_, stderr, err := finetune(append([]string{"--model", dir, "--data", text}, args...)...)
		assert.Error(t, err, want)
		assert.Contains(t, stderr, want)
	}
}
