package llama_test

import (
	"encoding/json"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

const vocabulary = 50

// tiny returns the config.json of a small model, with some settings changed or added.
func tiny(t *testing.T, changes string) []byte {
	t.Helper()
	config := map[string]any{
		"model_type": "llama", "vocab_size": vocabulary, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2,
		"num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 64, "initializer_range": 0.2,
		"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
	}
	var changed map[string]any
	require.NoError(t, json.Unmarshal([]byte("{"+changes+"}"), &changed))
	maps.Copy(config, changed)
	text, err := json.Marshal(config)
	require.NoError(t, err)
	return text
}

// inTransformers has transformers build a model as the variable model, and save it to dir. The folder keeps the
// config.json as it is given, and the one that transformers writes is in its subfolder "rewritten".
func inTransformers(t *testing.T, dir string, config []byte) *oracle.Session {
	t.Helper()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o644))
	return oracle.Run(t, `
		import pathlib, transformers
		transformers.logging.set_verbosity_error()
		transformers.logging.disable_progress_bar()
		torch.manual_seed(0)
		model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
		for p in model.parameters():
			if p.dim() == 1:
				p.data += torch.randn_like(p) / 4
		model.save_pretrained(folder)
		model.save_pretrained(folder + "/rewritten", max_shard_size="20KB")
		pathlib.Path(folder, "config.json").write_bytes(config)
		def gradients():
			return {name: p.grad for name, p in model.named_parameters()}`, oracle.Vars{"folder": dir, "config": config})
}

func load(t *testing.T, dir string, options ...llama.Option) *llama.Model {
	t.Helper()
	model, err := llama.Load(t.Context(), dir, options...)
	require.NoError(t, err)
	return model
}

func random(t *testing.T, changes string) *llama.Model {
	t.Helper()
	torch.ManualSeed(1)
	model, err := llama.New(tiny(t, changes))
	require.NoError(t, err)
	return model
}

func gradients(model any) map[string]*torch.Tensor {
	grads := map[string]*torch.Tensor{}
	for _, p := range nn.Parameters(model) {
		grads[p.Name] = p.Tensor.Grad()
	}
	return grads
}

// sequencesOf makes sequences that end in the end token, and whose first third is not trained on.
func sequencesOf(seed uint64, lengths ...int) (all []data.Sequence) {
	source := rand.New(rand.NewPCG(seed, 0))
	for _, length := range lengths {
		var s data.Sequence
		for i := range length {
			token := source.IntN(vocabulary)
			if i == length-1 {
				token = 2
			}
			s.Tokens = append(s.Tokens, token)
			if i < length/3 {
				token = data.Ignored
			}
			s.Labels = append(s.Labels, token)
		}
		all = append(all, s)
	}
	return all
}

func pack(t *testing.T, sequences []data.Sequence, device torch.Device) data.Packed {
	t.Helper()
	batch, err := data.PackSequences(sequences)
	require.NoError(t, err)
	batch.Tokens = batch.Tokens.To(device)
	batch.Positions = batch.Positions.To(device)
	batch.Labels = batch.Labels.To(device)
	return batch
}

func promptsOf(lengths ...int) (prompts [][]int) {
	for _, s := range sequencesOf(9, lengths...) {
		prompts = append(prompts, s.Tokens)
	}
	return prompts
}

func generate(t *testing.T, model *llama.Model, prompts [][]int, config llama.GenerateConfig) (tokens [][]int) {
	t.Helper()
	completions, err := model.Generate(t.Context(), prompts, config)
	require.NoError(t, err)
	for _, c := range completions {
		tokens = append(tokens, c.Tokens)
	}
	return tokens
}
