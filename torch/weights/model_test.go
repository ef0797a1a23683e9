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
