package llama_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

var families = map[string]string{
	"Llama 2":        `"num_key_value_heads": null, "rms_norm_eps": 1e-5, "pretraining_tp": 2, "rope_scaling": null`,
	"Llama 3":        `"rope_theta": 500, "tie_word_embeddings": true, "eos_token_id": [2, 7], "head_dim": 16, "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}`,
	"biases":         `"attention_bias": true, "mlp_bias": true, "pad_token_id": null, "num_key_value_heads": 1`,
	"linear scaling": `"rope_scaling": {"type": "linear", "factor": 2.5}`,
	"Mistral":        `"model_type": "mistral", "sliding_window": 5, "head_dim": 4`,
	"Mistral 0.3":    `"model_type": "mistral", "sliding_window": null, "rope_theta": 1e6`,
	"Qwen 2":         `"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": false, "max_window_layers": 1, "tie_word_embeddings": true`,
	"Qwen 2 windows": `"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": true, "max_window_layers": 1`,
	"Qwen 2 YaRN":    `"model_type": "qwen2", "head_dim": 16, "rope_theta": 100, "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32}`,
	"YaRN settings":  `"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "rope_theta": 100, "factor": 2, "beta_fast": 3, "beta_slow": 0.5, "truncate": false, "mscale": 2, "mscale_all_dim": 0.5, "original_max_position_embeddings": 32}`,
	"Qwen 3":         `"model_type": "qwen3", "attention_bias": true`,
	"SmolLM3":        `"model_type": "smollm3", "no_rope_layer_interval": 2, "use_sliding_window": true, "sliding_window": 6`,
}

func TestEachFamilyMatchesTransformers(t *testing.T) {
	for name, changes := range families {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			py := inTransformers(t, dir, tiny(t, changes))
			model := load(t, dir)

			tokens := torch.Randint(vocabulary, []int{3, 40})
			py.Run(`out = model(tokens, labels=tokens); out.loss.backward()`, oracle.Vars{"tokens": tokens})
			oracle.Close(t, py.Tensor("out.logits"), model.Forward(tokens), 2e-5)
			oracle.Close(t, py.Tensor("out.logits"), load(t, filepath.Join(dir, "rewritten"), llama.Deferred()).Forward(tokens), 2e-5)
			loss := model.Loss(data.Packed{Tokens: tokens, Labels: tokens})
			loss.Backward()
			oracle.Close(t, py.Tensor("out.loss"), loss, 1e-6)
			oracle.CloseDicts(t, py.Dict("gradients()"), gradients(model), 1e-5)

			// Together here, and each alone there.
			prompts := promptsOf(3, 17, 1, 9)
			var want [][]int
			py.Run(`
				model.eval()
				alone = [model.generate(torch.tensor([p]), attention_mask=torch.ones(1, len(p)), max_new_tokens=20, do_sample=False)[0, len(p):].tolist() for p in prompts]`,
				oracle.Vars{"prompts": prompts})
			py.Decode("alone", &want)
			assert.Equal(t, want, generate(t, model, prompts, llama.GenerateConfig{MaxTokens: 20}))

			saved := t.TempDir()
			require.NoError(t, model.Save(t.Context(), nil, saved))
			py.Run(`
				again, report = transformers.AutoModelForCausalLM.from_pretrained(saved, output_loading_info=True)
				assert not any(report.values()), report`, oracle.Vars{"saved": saved})
			oracle.Equal(t, py.Tensor("out.logits"), py.Tensor("again(tokens).logits"))
		})
	}
}

func TestPackedSequencesGiveTheLossAndGradientsOfEachAlone(t *testing.T) {
	for _, name := range []string{"Llama 3", "Mistral"} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			py := inTransformers(t, dir, tiny(t, families[name]))
			sequences := sequencesOf(1, 12, 2, 30, 1, 7, 19)
			var pairs [][][]int
			for _, s := range sequences {
				pairs = append(pairs, [][]int{s.Tokens, s.Labels})
			}
			py.Run(`
				losses = [F.cross_entropy(model(torch.tensor([x])).logits[0, :-1], torch.tensor(y[1:], dtype=torch.long), reduction="none") for x, y in pairs]
				count = sum(label != -100 for _, y in pairs for label in y[1:])
				loss = torch.cat(losses).sum() / count
				loss.backward()`, oracle.Vars{"pairs": pairs})

			bins, err := data.Bins(sequences, 32)
			require.NoError(t, err)
			inRows, err := data.PackBins(bins)
			require.NoError(t, err)
			require.Equal(t, []int{3, 32}, inRows.Tokens.Shape())
			for i, batch := range []data.Packed{pack(t, sequences, torch.CPU), inRows} {
				model := load(t, dir)
				if i == 1 {
					nn.Recompute(model, "model.layers.*")
					nn.Recompute(model, "**.self_attn")
				}
				loss := model.Loss(batch)
				loss.Backward()
				oracle.Close(t, py.Tensor("loss"), loss, 1e-6)
				oracle.CloseDicts(t, py.Dict("gradients()"), gradients(model), 1e-5)
				oracle.Equal(t, py.Tensor("torch.tensor(count)"), torch.FromScalar(batch.Targets))
			}
		})
	}
}

func TestSixteenBitsRoundAsInTransformers(t *testing.T) {
	dir := t.TempDir()
	py := inTransformers(t, dir, tiny(t, families["Qwen 3"]))
	tokens := torch.Randint(vocabulary, []int{2, 60})
	py.Run(`
		with torch.autocast("cpu", torch.bfloat16):
			mixed = model(tokens).logits
		narrow = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)(tokens).logits`, oracle.Vars{"tokens": tokens})
	torch.WithKernels(torch.KernelsPyTorch, func() {
		model := load(t, dir)
		amp.Autocast(torch.CPU, amp.BFloat16, func() { oracle.Equal(t, py.Tensor("mixed"), model.Forward(tokens)) })
		oracle.Equal(t, py.Tensor("narrow"), load(t, dir, llama.DType(torch.BFloat16)).Forward(tokens))
		nn.To(model, torch.BFloat16) // which must not round the rotary frequencies
		oracle.Equal(t, py.Tensor("narrow"), model.Forward(tokens))

		saved := t.TempDir()
		require.NoError(t, model.Save(t.Context(), nil, saved))
		py.Run(`again = transformers.AutoModelForCausalLM.from_pretrained(saved)(tokens).logits`, oracle.Vars{"saved": saved})
		oracle.Equal(t, py.Tensor("narrow"), py.Tensor("again"))
	})
}

func TestDropoutIsOnlyForTraining(t *testing.T) {
	model, tokens := random(t, `"attention_dropout": 0.5`), torch.Randint(vocabulary, []int{1, 9})
	config := llama.GenerateConfig{MaxTokens: 10, StopTokens: []int{}}
	assert.Equal(t, generate(t, random(t, ""), promptsOf(5), config), generate(t, model, promptsOf(5), config))
	assert.False(t, model.Forward(tokens).Equal(model.Forward(tokens)))
	nn.Eval(model)
	oracle.Equal(t, random(t, "").Forward(tokens), model.Forward(tokens))
}

func TestABadBatchIsRefused(t *testing.T) {
	model, tokens := random(t, ""), torch.Ones([]int{2, 4}, torch.Int64)
	for message, batch := range map[string]data.Packed{
		"has no Labels":              {Tokens: tokens},
		"has no Tokens":              {Labels: tokens},
		"must be [rows, length]":     {Tokens: tokens.View(-1), Labels: tokens},
		"both Positions and Lengths": {Tokens: tokens, Labels: tokens, Positions: tokens},
		"but their positions [8]":    {Tokens: tokens, Labels: tokens, Positions: tokens.View(-1), Lengths: []int{4, 4}},
		"do not fill rows of 4":      {Tokens: tokens, Labels: tokens, Positions: tokens, Lengths: []int{3, 3, 2}},
		"add up to 6, but it has 8":  {Tokens: tokens, Labels: tokens, Positions: tokens, Lengths: []int{4, 2}},
		"one class for each row":     {Tokens: tokens, Labels: tokens.Narrow(1, 1, 3)},
	} {
		assert.ErrorContains(t, torch.Try(func() { model.Loss(batch) }), message)
	}
}
