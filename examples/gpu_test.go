package examples

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/torch/cuda"
)

// These tests make their own data, since the host of a real GPU may have nothing else.

// onGPUs shows the job two GPUs, or the one that there is.
func onGPUs(t *testing.T, ranks int, example string, args ...string) *job {
	visible, set := os.LookupEnv("CUDA_VISIBLE_DEVICES")
	if !set {
		visible = []string{"0", "0,1"}[min(2, cuda.DeviceCount())-1]
	}
	return launch(t, ranks, example, args...).with("CUDA_VISIBLE_DEVICES=" + visible)
}

// stripes writes IDX files of images whose class is the place of a bright row.
func stripes(t *testing.T) string {
	const count, side = 200, 28
	images, labels := make([]byte, count*side*side), make([]byte, count)
	for i := range labels {
		labels[i] = byte(i % 10)
		for x := range 2 * side {
			images[i*side*side+(2+2*int(labels[i]))*side+x] = byte(155 + i/2)
		}
	}
	dir := t.TempDir()
	write := func(name string, items []byte, header ...uint32) {
		start, err := binary.Append(nil, binary.BigEndian, header)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), append(start, items...), 0o644))
	}
	for _, set := range []string{"train", "t10k"} {
		write(set+"-images-idx3-ubyte", images, 0x803, count, side, side)
		write(set+"-labels-idx1-ubyte", labels, 0x801, count)
	}
	return dir
}

func TestGPUMNIST(t *testing.T) {
	gpu.Need(t, 1)
	for _, args := range []string{"--tf32", "--model cnn --precision bf16", "--model cnn --precision fp16 --strategy sharded --workers 2"} {
		t.Run(args, func(t *testing.T) {
			t.Parallel()
			j := onGPUs(t, 2, "mnist", append(strings.Fields(args), "--data", stripes(t), "--batch-size", "10", "--steps", "60")...)
			s := j.finish(t)
			require.Contains(t, j.stderr.String(), "device=cuda:0")
			require.Equal(t, 200, s.Evaluated)
			require.Greater(t, s.Accuracy, 0.9)
		})
	}
}

func TestGPUGPTLearnsAndResumesExactly(t *testing.T) {
	gpu.Need(t, 1)
	for _, c := range []struct {
		ranks               int
		precision, strategy string
	}{{0, "bf16", "ddp"}, {2, "fp32", "sharded"}, {2, "bf16", "fsdp"}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			text, want, got := filepath.Join(dir, "text"), filepath.Join(dir, "want.safetensors"), filepath.Join(dir, "got.safetensors")
			require.NoError(t, os.WriteFile(text, []byte(strings.Repeat("func (r *Reader) Read(p []byte) error\n", 100)), 0o644))
			run := func(args ...string) summary {
				args = append(args, "--data", text, "--batch-size", "2", "--sample", "5", "--deterministic", "--precision", c.precision, "--strategy", c.strategy)
				return onGPUs(t, c.ranks, "gpt", args...).finish(t)
			}
			unbroken := run("--steps", "16", "--export", want)
			early := run("--steps", "3", "--checkpoint", filepath.Join(dir, "run"))
			run("--steps", "16", "--checkpoint", filepath.Join(dir, "run"), "--export", got)
			require.Less(t, unbroken.Loss, early.Loss-1)
			requireSameFile(t, want, got)
		})
	}
}

func TestGPUCheckpointsMoveToTheCPUAndBack(t *testing.T) {
	gpu.Need(t, 1)
	for _, flags := range []string{"--precision fp16 --strategy ddp", "--precision bf16 --strategy fsdp"} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			text := filepath.Join(dir, "text")
			require.NoError(t, os.WriteFile(text, []byte(strings.Repeat("func (r *Reader) Read(p []byte) error\n", 100)), 0o644))
			args := func(more string) []string {
				return append(strings.Fields("--batch-size 2 --layers 1 --sample 0 "+more), "--data", text, "--checkpoint", filepath.Join(dir, "run"))
			}
			first := onGPUs(t, 2, "gpt", args(flags+" --steps 6")...).finish(t)

			onCPU := launch(t, 2, "gpt", args("--steps 16")...)
			second := onCPU.finish(t)
			require.Regexp(t, `(?s)a kind of GPU that this one lacks.*resumed.*step=6.*device=cpu`, onCPU.stderr.String())
			require.Less(t, second.Loss, first.Loss)

			back := onGPUs(t, 2, "gpt", args(flags+" --steps 26")...)
			require.Less(t, back.finish(t).Loss, second.Loss)
			require.Regexp(t, `(?s)without this GPU.*resumed.*step=16.*device=cuda:0`, back.stderr.String())
		})
	}
}

func TestGPUARanksRandomStreamFollowsItToAnotherGPU(t *testing.T) {
	gpu.Need(t, 2)
	t.Parallel()
	dir := t.TempDir()
	text, want, got := filepath.Join(dir, "text"), filepath.Join(dir, "want.safetensors"), filepath.Join(dir, "got.safetensors")
	require.NoError(t, os.WriteFile(text, []byte(strings.Repeat("func (r *Reader) Read(p []byte) error\n", 100)), 0o644))
	run := func(visible string, args ...string) {
		args = append(args, "--data", text, "--batch-size", "2", "--layers", "1", "--sample", "0", "--deterministic")
		launch(t, 2, "gpt", args...).with("CUDA_VISIBLE_DEVICES=" + visible).finish(t)
	}
	run("0,1", "--steps", "6", "--export", want)
	for leg, visible := range []string{"0,1", "0", "0,1"} { // with one, rank 1 is on cuda:0 too
		run(visible, "--steps", fmt.Sprint(2*leg+2), "--checkpoint", filepath.Join(dir, "run"), "--export", got)
	}
	requireSameFile(t, want, got)
}

func TestGPUDCGAN(t *testing.T) {
	gpu.Need(t, 1)
	t.Parallel()
	args := []string{"--data", stripes(t), "--width", "8", "--batch-size", "10", "--lr", "2e-3", "--checkpoint", t.TempDir(), "--steps"}
	before := onGPUs(t, 2, "dcgan", append(args, "1")...).finish(t)
	after := onGPUs(t, 2, "dcgan", append(args, "100")...).finish(t)
	require.Less(t, after.PixelError, 0.75*before.PixelError)
}

func TestGPUClassify(t *testing.T) {
	gpu.Need(t, 1)
	t.Parallel()
	var records strings.Builder
	for i := range 200 {
		word := []string{"good", "bad"}[i%2]
		fmt.Fprintf(&records, "{\"text\": \"%s%s\", \"label\": %q}\n", strings.Repeat("very ", i%7), word, word)
	}
	path := filepath.Join(t.TempDir(), "data.jsonl")
	require.NoError(t, os.WriteFile(path, []byte(records.String()), 0o644))
	require.Equal(t, 1.0, onGPUs(t, 2, "classify", "--data", path, "--batch-size", "10").finish(t).Accuracy)
}

// tinyChatModel writes the folder of a random model, whose tokens are the printable ASCII characters and the marks of turns.
func tinyChatModel(t *testing.T) string {
	dir, vocabulary := t.TempDir(), map[string]int{"<turn>": 0, "<end>": 1, "Ġ": 2, "Ċ": 3}
	for c := '!'; c <= '~'; c++ {
		vocabulary[string(c)] = len(vocabulary)
	}
	vocabularyText, err := json.Marshal(vocabulary)
	require.NoError(t, err)
	const byteLevel = `{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true}`
	for name, text := range map[string]string{
		"tokenizer.json": `{"added_tokens": [{"id": 0, "content": "<turn>", "special": true}, {"id": 1, "content": "<end>", "special": true}],
			"pre_tokenizer": ` + byteLevel + `, "decoder": ` + byteLevel + `, "model": {"type": "BPE", "merges": [], "vocab": ` + string(vocabularyText) + `}}`,
		"tokenizer_config.json": `{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}`,
		"chat_template.jinja":   `{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant: {% endif %}`,
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	model, err := llama.New([]byte(`{"model_type": "llama", "vocab_size": 104, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
		"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 1, "initializer_range": 0.2}`))
	require.NoError(t, err)
	require.NoError(t, model.Save(t.Context(), nil, dir))
	return dir
}

func TestGPUChat(t *testing.T) {
	gpu.Need(t, 1)
	model := tinyChatModel(t)
	for _, args := range []string{"--precision bf16 --strategy fsdp", "--lora 0 --precision fp16 --recompute"} {
		t.Run(args, func(t *testing.T) {
			t.Parallel()
			j := onGPUs(t, min(2, cuda.DeviceCount()), "chat", append(strings.Fields(args), "--model", model, "--steps", "20", "--lr", "1e-2", "--max-tokens", "4", "--export", t.TempDir())...)
			s := j.finish(t)
			require.Contains(t, j.stderr.String(), "device=cuda:0")
			require.Less(t, s.EvalLoss, s.EvalLossBefore-1)
		})
	}
}
