package weights_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/weights"
)

type network struct {
	FC     *nn.Linear
	Norm   *nn.BatchNorm // has an int64 scalar
	Turned *torch.Tensor `nn:",buffer"`
}

func newNetwork(in int) *network {
	half := nn.WithDType(torch.BFloat16)
	return &network{nn.NewLinear(in, 4, half), nn.NewBatchNorm(4, half), torch.Randn([]int{2, 5}).Transpose(0, 1)}
}

func TestTransformersFindsTheEmbeddingOfAModelWithATiedHead(t *testing.T) {
	py := oracle.Run(t, `
	import transformers
	transformers.logging.set_verbosity_error()
	config = transformers.GPT2Config(n_layer=0, n_embd=4, n_head=1, n_positions=3, vocab_size=5)`, nil)
	type transformer struct {
		WTE, WPE *nn.Embedding
		Norm     *nn.LayerNorm `nn:"ln_f"`
	}
	model := &struct {
		Transformer transformer
		LMHead      struct{ Weight *torch.Tensor }
	}{Transformer: transformer{nn.NewEmbedding(5, 4), nn.NewEmbedding(3, 4), nn.NewLayerNorm(4)}}
	embedding := model.Transformer.WTE.Weight
	model.LMHead.Weight = embedding
	for _, name := range []string{"model.safetensors", "model.safetensors.index.json"} {
		dir := t.TempDir()
		require.NoError(t, weights.SaveModel(t.Context(), filepath.Join(dir, name), model))
		py.Run("config.save_pretrained(dir)", oracle.Vars{"dir": dir})
		oracle.Equal(t, embedding, py.Tensor("transformers.GPT2Model.from_pretrained(dir).wte.weight"))
		oracle.Equal(t, embedding, py.Tensor("transformers.GPT2LMHeadModel.from_pretrained(dir).lm_head.weight"))
		oracle.EqualDicts(t, nn.StateDict(model), load(t, dir))
	}

	path := filepath.Join(t.TempDir(), "model.safetensors")
	require.NoError(t, weights.SaveModel(t.Context(), path, model, weights.PreferNames("absent", "lm_head.weight")))
	oracle.Equal(t, embedding, oracle.Run(t, "from safetensors.torch import load_file", oracle.Vars{"path": path}).Tensor(`load_file(path)["lm_head.weight"]`))
	assert.ErrorContains(t, weights.SaveModel(t.Context(), path, nn.StateDict(model)), "a model is a pointer to a struct")
}

func TestModelToPythonAndBack(t *testing.T) {
	for name, python := range map[string]string{
		"model.safetensors": "from safetensors.torch import load_file as load, save_file\nsave = lambda d, path: save_file({k: v.contiguous() for k, v in d.items()}, path)",
		"model.pt":          "from torch import load, save",
	} {
		path := filepath.Join(t.TempDir(), name)
		model := newNetwork(3)
		model.Norm.Forward(model.FC.Forward(torch.Randn([]int{8, 3}, torch.BFloat16)))
		require.False(t, model.Turned.IsContiguous())
		require.NoError(t, weights.Save(t.Context(), path, nn.StateDict(model)))

		py := oracle.Run(t, python, oracle.Vars{"path": path})
		py.Run(`
		m = nn.ModuleDict(dict(fc=nn.Linear(3, 4), norm=nn.BatchNorm1d(4))).bfloat16()
		m.register_buffer("turned", torch.empty(2, 5).T)
		m.load_state_dict(load(path))`, nil)
		oracle.EqualDicts(t, nn.StateDict(model), py.Dict("m.state_dict()"))
		py.Run(`
		m.norm(m.fc(torch.randn(8, 3).bfloat16()))
		save(m.state_dict(), path)`, nil)

		back, tensors := newNetwork(3), load(t, path)
		require.NoError(t, nn.LoadStateDict(back, tensors))
		oracle.EqualDicts(t, py.Dict("m.state_dict()"), nn.StateDict(back))
		assert.EqualValues(t, 2, tensors["norm.num_batches_tracked"].Item())

		assert.ErrorContains(t, nn.LoadStateDict(newNetwork(7), tensors), "fc.weight: the shape is [4 3], but the model's is [4 7]")
		tensors["fc.offset"] = tensors["fc.bias"]
		delete(tensors, "fc.bias")
		err := nn.LoadStateDict(back, tensors)
		assert.ErrorContains(t, err, "missing keys: fc.bias")
		assert.ErrorContains(t, err, "unexpected keys: fc.offset")
	}
}
