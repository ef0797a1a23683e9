package nn_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

type dict = map[string]*torch.Tensor

func TestAFailedLoadNamesEveryProblemAndChangesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		spoil   func(dict)
		want    []string
		lenient bool // whether a lenient load fails too
	}{
		"keys": {spoil: func(d dict) {
			d["extra"], d["mask"] = d["norm.bias"], d["norm.bias"]
			delete(d, "norm.bias")
			delete(d, "head.bias")
		}, want: []string{"missing keys: norm.bias, head.bias", "unexpected keys: extra, mask"}},
		"every name of a tie": {spoil: func(d dict) {
			delete(d, "embed.weight")
			delete(d, "head.weight")
		}, want: []string{"missing keys: embed.weight, head.weight"}},
		"shapes": {func(d dict) { d["norm.bias"], d["head.bias"] = torch.Ones([]int{1}), torch.Ones([]int{5, 1}) },
			[]string{"norm.bias: the shape is [1], but the model's is [3]", "head.bias: the shape is [5 1], but the model's is [5]"}, true},
		"a broken tie": {func(d dict) { d["head.weight"] = d["head.weight"].Neg() }, []string{"head.weight: the model ties it to embed.weight"}, true},
		"nil":          {func(d dict) { d["head.bias"] = nil }, []string{"head.bias: the tensor is nil"}, true},
		"freed":        {func(d dict) { d["head.bias"].Free() }, []string{"head.bias: ", "freed"}, true},
		"meta":         {func(d dict) { d["head.bias"] = torch.Empty([]int{5}, torch.Meta) }, []string{"head.bias: a tensor on the meta device"}, true},
		"complex":      {func(d dict) { d["head.bias"] = d["head.bias"].To(torch.Complex64) }, []string{"head.bias: the dtype is complex64"}, true},
		"sparse":       {func(d dict) { d["head.bias"] = torch.Zeros([]int{5}, torch.SparseCOO) }, []string{"head.bias: the layout"}, true},
		"packed":       {func(d dict) { d["head.bias"] = torch.Empty([]int{5}, torch.Float4E2M1FNX2) }, []string{"head.bias: "}, true},
	} {
		t.Run(name, func(t *testing.T) {
			model, source := newTiedModel(), nn.StateDict(newTiedModel())
			before := nn.StateDict(nn.Clone(model))
			c.spoil(source)
			err := nn.LoadStateDict(model, source)
			for _, want := range c.want {
				assert.ErrorContains(t, err, want)
			}
			oracle.EqualDicts(t, before, nn.StateDict(model))
			assert.Equal(t, c.lenient, nn.LoadStateDict(model, source, nn.WithLenient(nil)) != nil)
		})
	}
}

func TestLoadingKeepsHandlesAndDTypes(t *testing.T) {
	for name, change := range map[string]func(dict){
		"as it is":          func(dict) {},
		"one name of a tie": func(d dict) { delete(d, "embed.weight") },
		"a tie as copies":   func(d dict) { d["head.weight"] = d["head.weight"].Clone() },
		"another dtype":     func(d dict) { d["head.bias"] = d["head.bias"].To(torch.Float64) },
	} {
		t.Run(name, func(t *testing.T) {
			model, source := newTiedModel(), newTiedModel()
			source.backward()
			nn.InitConstant(source.Embed.Weight.Detach().Select(0, 4), math.NaN())
			handles, given := nn.StateDict(model), nn.StateDict(source)
			change(given)
			requireNoLeak(t, func() { require.NoError(t, nn.LoadStateDict(model, given)) })
			oracle.EqualDicts(t, nn.StateDict(source), handles)
			assert.True(t, model.Head.Bias.IsLeaf() && model.Head.Bias.RequiresGrad())
		})
	}
}

func TestALenientLoadReportsWhatItSkipped(t *testing.T) {
	model, other := nn.NewLinear(2, 2), nn.NewLinear(2, 2)
	bias := model.Bias.Clone()
	var skipped nn.Skipped
	require.NoError(t, nn.LoadStateDict(model, dict{"weight": other.Weight, "b": nil, "a": other.Bias}, nn.WithLenient(&skipped)))
	assert.Equal(t, nn.Skipped{Missing: []string{"bias"}, Unexpected: []string{"a", "b"}}, skipped)
	oracle.EqualDicts(t, dict{"weight": other.Weight, "bias": bias}, nn.StateDict(model))
}

func TestAModelLoadsItsOwnTensorsRearranged(t *testing.T) {
	model := &struct{ A, B, C *torch.Tensor }{weight(), weight(), dense().Weight}
	want := dict{"a": model.B.Clone(), "b": model.A.Clone(), "c": model.C.T().Clone()}
	require.NoError(t, nn.LoadStateDict(model, dict{"a": model.B, "b": model.A, "c": model.C.T()}))
	oracle.EqualDicts(t, want, nn.StateDict(model))
}

func TestAnExpandedTensorCannotBeLoaded(t *testing.T) {
	model := &struct{ Empty, Wide *torch.Tensor }{torch.Ones([]int{0}), torch.Ones([]int{1}).Expand(3)}
	err := nn.LoadStateDict(model, dict{"empty": r(0), "wide": r(3)})
	assert.ErrorContains(t, err, "wide: the model's tensor is an expanded view")
	assert.NotContains(t, err.Error(), "empty")
}
