package weights_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/solo"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/weights"
)

func TestReadIntoGivesAnyBoxOfWhatPythonSaved(t *testing.T) {
	dir := t.TempDir()
	want := oracle.Run(t, `
		from safetensors.torch import save_file
		d = {"tall": torch.randn(3000, 1100), "cube": torch.randn(4, 5, 6).bfloat16(), "one": torch.tensor(7)}
		save_file(d, folder + "/a.safetensors")
		torch.save(d | {"cube": d["cube"].permute(2, 1, 0).contiguous().permute(2, 1, 0)}, folder + "/a.pt")`, oracle.Vars{"folder": dir}).Dict("d")
	for _, name := range []string{"a.safetensors", "a.pt"} {
		file, err := weights.Open(t.Context(), filepath.Join(dir, name))
		require.NoError(t, err)
		for _, c := range []struct {
			key           string
			offset, shape []int
		}{{"tall", []int{17, 100}, []int{2900, 3}}, {"cube", []int{1, 2, 3}, []int{3, 1, 2}}, {"cube", nil, []int{4, 5, 6}}, {"one", nil, nil}} {
			box, got := want[c.key], torch.Empty(c.shape, torch.Float64)
			for d, start := range c.offset {
				box = box.Narrow(d, start, c.shape[d])
			}
			require.NoError(t, file.ReadInto(t.Context(), c.key, c.offset, got))
			oracle.Equal(t, box.To(torch.Float64), got, c)
		}
		assert.ErrorContains(t, file.ReadInto(t.Context(), "cube", []int{2, 0, 0}, torch.Empty([]int{3, 5, 6})), "no part of shape [3 5 6] at [2 0 0]")
		assert.ErrorContains(t, file.ReadInto(t.Context(), "none", nil, torch.Empty(nil)), `no tensor "none"`)
		assert.NoError(t, file.Close())
	}
}

func TestLoadModelChecksBeforeItChanges(t *testing.T) {
	type tied struct{ A, B *nn.Linear }
	model := &tied{nn.NewLinear(3, 3), nn.NewLinear(3, 3)}
	model.B.Weight = model.A.Weight
	before, other := nn.StateDict(nn.Clone(model)), nn.StateDict(&tied{nn.NewLinear(3, 3), nn.NewLinear(3, 3)})
	load := func(change func(dict map[string]*torch.Tensor), options ...nn.Option) error {
		dict := map[string]*torch.Tensor{}
		for key, value := range other {
			dict[key] = value.To(torch.Float64)
		}
		dict["b.weight"] = dict["a.weight"].Clone()
		change(dict)
		file := filepath.Join(t.TempDir(), "model.safetensors")
		require.NoError(t, weights.Save(t.Context(), file, dict))
		return weights.LoadModel(t.Context(), file, model, options...)
	}
	for want, change := range map[string]func(map[string]*torch.Tensor){
		"missing keys: a.bias":            func(d map[string]*torch.Tensor) { delete(d, "a.bias") },
		"unexpected keys: c":              func(d map[string]*torch.Tensor) { d["c"] = torch.Ones(nil) },
		"b.bias: the shape is [4]":        func(d map[string]*torch.Tensor) { d["b.bias"] = torch.Ones([]int{4}) },
		"the model's float32 cannot hold": func(d map[string]*torch.Tensor) { d["b.bias"] = torch.Ones([]int{3}, torch.Complex64) },
		"but their values differ":         func(d map[string]*torch.Tensor) { d["b.weight"] = other["b.weight"] },
	} {
		assert.ErrorContains(t, load(change), want)
		oracle.EqualDicts(t, before, nn.StateDict(model))
	}
	var skipped nn.Skipped
	require.NoError(t, load(func(d map[string]*torch.Tensor) { delete(d, "a.bias") }, nn.WithLenient(&skipped)))
	assert.Equal(t, []string{"a.bias"}, skipped.Missing)
	oracle.Equal(t, other["a.weight"], model.B.Weight)
	oracle.Equal(t, other["b.bias"], model.B.Bias)
	oracle.Equal(t, before["a.bias"], model.A.Bias)
}

func TestLoadModelCostsOneCopyOfTheWeights(t *testing.T) {
	if !solo.Process(t) {
		return
	}
	const weightsMiB = 256
	build := func() *nn.Sequential {
		return nn.NewSequential(nn.NewLinear(4096, 4096), nn.NewLinear(4096, 4096), nn.NewLinear(4096, 4096), nn.NewLinear(4096, 4096))
	}
	file := filepath.Join(t.TempDir(), "model.safetensors")
	standIns := map[string]*torch.Tensor{}
	for key, value := range nn.StateDict(nn.Defer(build)) {
		standIns[key] = torch.Zeros(nil).Expand(value.Shape()...)
	}
	require.NoError(t, weights.Save(t.Context(), file, standIns, weights.Streamed(func(name string) (*torch.Tensor, error) {
		return torch.Ones(standIns[name].Shape()), nil
	})))
	idle := solo.ResidentMiB(t) - int(weightsMiB/4) // the allocator still has the block that those were made in

	model := nn.Defer(build)
	require.NoError(t, weights.LoadModel(t.Context(), file, model))
	assert.Less(t, solo.PeakMiB(t)-idle, weightsMiB*115/100)
	assert.InDelta(t, 1, nn.StateDict(model)["3.weight"].Min().Item(), 0)
}
