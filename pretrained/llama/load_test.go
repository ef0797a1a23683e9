package llama_test

import (
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/pretrained/lora"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/weights"
)

func TestWhatIsNotImplementedIsRefusedByName(t *testing.T) {
	for changes, message := range map[string]string{
		`"model_type": "gemma2"`:                                     `model_type is "gemma2"`,
		`"hidden_act": "gelu"`:                                       "hidden_act is gelu",
		`"quantization_config": {"quant_method": "awq"}`:             "quantization_config",
		`"architectures": ["LlamaForSequenceClassification"]`:        "LlamaForSequenceClassification",
		`"auto_map": {"AutoModelForCausalLM": "custom.Model"}`:       "auto_map is custom.Model",
		`"is_causal": false`:                                         "is_causal",
		`"rope_interleaved": true`:                                   "rope_interleaved",
		`"sliding_window": 8`:                                        "sliding_window is 8",
		`"partial_rotary_factor": 0.5`:                               "partial_rotary_factor is 0.5",
		`"rope_scaling": {"type": "dynamic", "factor": 2}`:           "rope_type is dynamic",
		`"rope_scaling": {"type": "longrope", "long_factor": [1]}`:   "rope_type is longrope",
		`"rope_scaling": {"type": "default", "mrope_section": [1]}`:  "mrope_section",
		`"rope_scaling": {"type": "linear"}`:                         "needs a positive factor",
		`"rope_scaling": {"rope_type": "llama3", "factor": 8}`:       "low_freq_factor",
		`"model_type": "qwen3", "layer_types": ["a", "b"]`:           "layer_types is a",
		`"model_type": "qwen3", "layer_types": ["full_attention"]`:   "1 items for 2 layers",
		`"model_type": "smollm3", "no_rope_layers": [1]`:             "1 items for 2 layers",
		`"model_type": "mistral", "sliding_window": 0`:               "no positive sliding_window",
		`"num_key_value_heads": 4`:                                   "no multiple",
		`"num_attention_heads": 0`:                                   "num_attention_heads is 0",
		`"num_hidden_layers": 1000000000`:                            "must be from 1 to 1024",
		`"head_dim": 7`:                                              "an even one",
		`"pad_token_id": 50`:                                         "pad_token_id",
		`"hidden_size": "48"`:                                        "hidden_size",
		`"rope_parameters": {"full_attention": {"rope_theta": 100}}`: "full_attention",
	} {
		_, err := llama.New(tiny(t, changes))
		require.ErrorContains(t, err, message, changes)
		unimplemented := regexp.MustCompile("implement|unknown field").MatchString(err.Error())
		assert.Equal(t, unimplemented, errors.Is(err, errors.ErrUnsupported), changes)
	}
	_, err := llama.New(tiny(t, ""), llama.DType(torch.Int8))
	assert.ErrorContains(t, err, "cannot be int8")
	_, err = llama.Load(t.Context(), "HuggingFaceTB/SmolLM2-135M-Instruct")
	assert.ErrorContains(t, err, "such as hub.Model returns")
}

func TestFoldersAsPeopleHaveThem(t *testing.T) {
	const embedding, head, norm = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
	config := tiny(t, `"tie_word_embeddings": true`)
	model, tokens := random(t, `"tie_word_embeddings": true`), torch.Randint(vocabulary, []int{1, 5})
	type dict = map[string]*torch.Tensor
	for name, c := range map[string]struct {
		change  func(dict)
		message string
	}{
		"only the output layer": {func(d dict) { delete(d, embedding) }, ""},
		"two equal copies":      {func(d dict) { d[head] = d[head].Clone() }, ""},
		"rotary frequencies":    {func(d dict) { d["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.Ones([]int{4}) }, ""},
		"two different copies":  {func(d dict) { d[head] = d[head].Detach().Clone(); d[head].SetIndex(1, -1, -1) }, "set tie_word_embeddings to false"},
		"one missing":           {func(d dict) { delete(d, norm) }, norm},
		"one too many":          {func(d dict) { d["score.weight"] = d[norm].Clone() }, "score.weight"},
		"a wrong shape":         {func(d dict) { d[norm] = torch.Ones([]int{3}) }, "the shape is [3]"},
		"integers":              {func(d dict) { d[norm] = d[norm].To(torch.Int8) }, "quantised"},
	} {
		for _, file := range []string{"model.safetensors", "pytorch_model.bin"} {
			dir, tensors := t.TempDir(), nn.StateDict(model)
			c.change(tensors)
			require.NoError(t, weights.Save(t.Context(), filepath.Join(dir, file), tensors))
			fromWindows := "\ufeff" + strings.ReplaceAll(string(config), ",", ",\r\n")
			require.NoError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(fromWindows), 0o644))
			loaded, err := llama.Load(t.Context(), dir)
			if c.message != "" {
				assert.ErrorContains(t, err, c.message, name)
				assert.ErrorContains(t, err, dir, name)
				assert.Equal(t, name == "integers", errors.Is(err, errors.ErrUnsupported), name)
				continue
			}
			require.NoError(t, err, name)
			oracle.Equal(t, model.Forward(tokens), loaded.Forward(tokens), name)
		}
	}
}

func TestADeferredModelOutlivesItsContextAndTheCollector(t *testing.T) {
	dir, model, tokens := t.TempDir(), random(t, ""), torch.Randint(vocabulary, []int{1, 5})
	require.NoError(t, model.Save(t.Context(), nil, dir))
	var loaded *llama.Model
	t.Run("load", func(t *testing.T) { loaded = load(t, dir, llama.Deferred()) })
	native.Collect()
	runtime.GC()
	oracle.Equal(t, model.Forward(tokens), loaded.Forward(tokens))
}

func TestLoadingDrawsNothing(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, random(t, "").Save(t.Context(), nil, dir))
	torch.ManualSeed(3)
	want := torch.Rand([]int{4})
	torch.ManualSeed(3)
	load(t, dir)
	oracle.Equal(t, want, torch.Rand([]int{4}))
}

func TestAModelWithAnAdapterIsNotSavedAsIfItHadNone(t *testing.T) {
	model := random(t, "")
	adapter, err := lora.Add(model, lora.Config{})
	require.NoError(t, err)
	assert.ErrorContains(t, model.Save(t.Context(), nil, t.TempDir()), "merge an adapter")
	require.NoError(t, adapter.Merge())
	assert.NoError(t, model.Save(t.Context(), nil, t.TempDir()))
}

func TestOnlyWhatConfigJSONDescribesIsSaved(t *testing.T) {
	model, dir := random(t, ""), t.TempDir()
	grow := func(weight **torch.Tensor) {
		*weight = nn.NewParameter(torch.Cat([]*torch.Tensor{*weight, torch.Randn([]int{2, 48})}, 0))
	}
	grow(&model.Decoder.EmbedTokens.Weight)
	assert.ErrorContains(t, model.Save(t.Context(), nil, dir), `"lm_head.weight" has shape [50 48], where config.json and the embedding imply [52 48]`)
	grow(&model.LMHead.Weight)
	require.NoError(t, model.Save(t.Context(), nil, dir))
	prompts, config := [][]int{{51, 3}}, llama.GenerateConfig{MaxTokens: 5}
	assert.Equal(t, generate(t, model, prompts, config), generate(t, load(t, dir), prompts, config))

	model.Decoder.Layers = model.Decoder.Layers[:1]
	assert.ErrorContains(t, model.Save(t.Context(), nil, dir), `has lost "model.layers.1.`)
}

func TestSavingIntoAFolderThatIsInUse(t *testing.T) {
	model, modelDir, adapterDir := random(t, ""), t.TempDir(), t.TempDir()
	older := random(t, `"initializer_range": 1`)
	require.NoError(t, weights.SaveModel(t.Context(), filepath.Join(modelDir, "model.safetensors.index.json"), older, weights.ShardSize(30_000)))
	require.NoError(t, model.Save(t.Context(), nil, modelDir))
	oracle.EqualDicts(t, nn.StateDict(model), nn.StateDict(load(t, modelDir)))
	entries, err := os.ReadDir(modelDir)
	require.NoError(t, err)
	assert.Len(t, entries, 2, "the older shards are gone")

	adapter, err := lora.Add(model, lora.Config{})
	require.NoError(t, err)
	require.NoError(t, adapter.Save(t.Context(), nil, adapterDir))
	assert.ErrorContains(t, adapter.Save(t.Context(), nil, modelDir), "cannot share a folder")
	require.NoError(t, adapter.Merge())
	assert.ErrorContains(t, model.Save(t.Context(), nil, adapterDir), "cannot share a folder")
}

func TestAConfigurationAsPeopleSaveIt(t *testing.T) {
	model, err := llama.New(append([]byte("\ufeff"), tiny(t, "")...))
	require.NoError(t, err)
	assert.Equal(t, vocabulary, model.VocabularySize())
	for config, want := range map[string]string{
		"{\n\"model_type\": \"llama\",\n}":                             "in line 3",
		`{"model_type": "mamba2", "time_step_limit": [0.0, Infinity]}`: `model_type is "mamba2"`,
	} {
		path := filepath.Join(t.TempDir(), "config.json")
		require.NoError(t, os.WriteFile(path, []byte(config), 0o644))
		_, err := llama.Load(t.Context(), filepath.Dir(path))
		assert.ErrorContains(t, err, path)
		assert.ErrorContains(t, err, want)
	}
}
