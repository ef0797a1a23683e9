package checkpoint_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

type dict = map[string]*torch.Tensor

func TestAStateDictIsAPart(t *testing.T) {
	for name, partOf := range map[string]func(*nn.Linear) any{
		"a map":                func(m *nn.Linear) any { return nn.StateDict(m) },
		"a pointer to a map":   func(m *nn.Linear) any { return new(nn.StateDict(m)) },
		"a slice":              func(m *nn.Linear) any { return nn.Parameters(m) },
		"a pointer to a slice": func(m *nn.Linear) any { return new(nn.Parameters(m)) },
		"each rank's map":      func(m *nn.Linear) any { return checkpoint.PerRank(nn.StateDict(m)) },
	} {
		store, from, to := open(t, alone(t), t.TempDir()), nn.NewLinear(2, 3), nn.NewLinear(2, 3)
		require.NoError(t, store.Save(t.Context(), 1, checkpoint.State{"part": partOf(from), "seven": torch.FromScalar(7.0)}, noScore), name)
		seven := torch.FromScalar(0.0)
		_, err := store.Resume(t.Context(), checkpoint.State{"part": partOf(to), "seven": seven})
		require.NoError(t, err, name)
		oracle.EqualDicts(t, nn.StateDict(from), nn.StateDict(to))
		require.Equal(t, 7.0, seven.Item())
		_, err = store.Resume(t.Context(), checkpoint.State{"part": partOf(nn.NewLinear(2, 3, nn.WithBias(false))), "seven": seven})
		require.ErrorContains(t, err, "unexpected keys: bias", name)
	}
}

func TestAnEmptyStateDictIsFilled(t *testing.T) {
	store, best := open(t, alone(t), t.TempDir()), nn.StateDict(nn.NewLinear(2, 3))
	var named []torch.NamedTensor
	var entries dict
	require.NoError(t, store.Save(t.Context(), 1, checkpoint.State{"a": &entries, "b": &named}, noScore))
	require.NoError(t, store.Save(t.Context(), 2, checkpoint.State{"a": best, "b": best, "c": best}, noScore))

	_, err := store.Resume(t.Context(), checkpoint.State{"a": &entries, "b": &named, "c": named})
	require.ErrorContains(t, err, "give a pointer to it")
	require.Empty(t, entries, "it is put back")
	require.Empty(t, named)

	made := dict{}
	_, err = store.Resume(t.Context(), checkpoint.State{"a": &entries, "b": &named, "c": made})
	require.NoError(t, err)
	for _, got := range []dict{entries, made, {named[0].Name: named[0].Tensor, named[1].Name: named[1].Tensor}} {
		oracle.EqualDicts(t, best, got)
	}
}

func TestValueRefusesWhatJSONWouldLose(t *testing.T) {
	model, store := nn.NewLinear(1, 1), open(t, alone(t), t.TempDir())
	type later struct {
		Step int
		Best *torch.Tensor
	}
	for name, value := range map[string]checkpoint.Stateful{
		"a state dict":          checkpoint.Value(new(nn.StateDict(model))),
		"parameters":            checkpoint.Value(new(nn.Parameters(model))),
		"a model":               checkpoint.Value(model),
		"a tensor":              checkpoint.Value(&model.Weight),
		"a field that is nil":   checkpoint.Value(&later{}),
		"one behind interfaces": checkpoint.Value(&map[string]any{"a": []any{1, model.Weight}}),
		"an optimizer":          checkpoint.Value(&struct{ Opt optim.Optimizer }{optim.NewSGD(nn.Parameters(model), 1)}),
	} {
		require.ErrorContains(t, store.Save(t.Context(), 1, checkpoint.State{"v": value}, noScore), "would lose the tensors", name)
	}
	type excused struct {
		Step  int
		Cache *torch.Tensor `json:"-"`
		other *torch.Tensor
	}
	var got excused
	carry(t, &excused{7, model.Weight, model.Bias}, &got)
	require.Equal(t, excused{Step: 7}, got)

	err := store.Save(t.Context(), 1, checkpoint.State{"v": []*torch.Tensor{model.Weight}}, noScore)
	require.ErrorContains(t, err, "put tensors in a struct or a state dict")
}

func TestATiedWeightIsStoredUnderItsFirstName(t *testing.T) {
	dir, weight := t.TempDir(), nn.NewParameter(torch.Ones([]int{2}))
	store := open(t, alone(t), dir, checkpoint.InBackground())
	require.NoError(t, store.Save(t.Context(), 1, checkpoint.State{"model": &struct{ WTE, Head *torch.Tensor }{weight, weight}}, noScore))
	require.NoError(t, store.Close())
	var keys []string
	oracle.Run(t, "from safetensors.torch import load_file", oracle.Vars{"path": filepath.Join(dir, "step-00000001", "model.safetensors")}).
		Decode("list(load_file(path))", &keys)
	require.Equal(t, []string{"wte"}, keys)
}
