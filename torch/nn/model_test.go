package nn_test

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

func weight() *torch.Tensor { return nn.NewParameter(torch.Randn([]int{2})) }

func dense() *nn.Linear { return nn.NewLinear(2, 2, nn.WithBias(false)) }

type base struct {
	nn.Mode
	Head  *nn.Linear
	Scale *torch.Tensor
}

type tree struct {
	Weight       *torch.Tensor
	Parent, Leaf *tree
}

type tiedModel struct {
	Embed *nn.Embedding
	Norm  *nn.BatchNorm
	Head  *nn.Linear
	Mask  *torch.Tensor `nn:",buffer,nonpersistent"`
}

func newTiedModel() *tiedModel {
	m := &tiedModel{nn.NewEmbedding(5, 3), nn.NewBatchNorm(3), nn.NewLinear(3, 5), nn.NewBuffer(torch.Ones([]int{3}))}
	m.Head.Weight = m.Embed.Weight
	return m
}

func (m *tiedModel) Forward(x *torch.Tensor) *torch.Tensor {
	return m.Head.Forward(m.Norm.Forward(m.Embed.Forward(x)).Mul(m.Mask))
}

func (m *tiedModel) backward() { m.Forward(torch.FromSlice([]int{0, 3, 1})).Square().Sum().Backward() }

func TestKeys(t *testing.T) {
	type T = *torch.Tensor
	cyclic := func(root *tree) {
		*root = tree{Weight: weight(), Parent: root, Leaf: &tree{Weight: weight(), Parent: root}}
	}
	pointed, byValue, embedded := &tree{}, &struct{ Root tree }{}, &struct{ *tree }{&tree{}}
	cyclic(pointed)
	cyclic(&byValue.Root)
	cyclic(embedded.tree)
	loop := []any{weight(), nil}
	loop[1] = loop
	emptyLoop := []any{nil}
	emptyLoop[0] = emptyLoop
	for name, c := range map[string]struct {
		model               any
		parameters, buffers []string
		saved               []string // if not the two together
	}{
		"snake case": {
			model: &struct{ FC1, InProjWeight, LMHead, WTE, LN_1, Conv2D, FC2Bias, H T }{
				weight(), weight(), weight(), weight(), weight(), weight(), weight(), weight(),
			},
			parameters: []string{"fc1", "in_proj_weight", "lm_head", "wte", "ln_1", "conv2d", "fc2_bias", "h"},
		},
		"containers": {
			model: &struct {
				List  []*nn.Linear
				Array [1]nn.Linear
				Names map[string]any
				IDs   map[int][]T `nn:"ids"`
			}{
				[]*nn.Linear{dense(), nil, dense()}, [1]nn.Linear{*dense()},
				map[string]any{"b": dense(), "a": weight(), "c": 3, "d": nil}, map[int][]T{10: {weight()}, 9: {nil, weight()}},
			},
			parameters: []string{"list.0.weight", "list.2.weight", "array.0.weight", "names.a", "names.b.weight", "ids.9.1", "ids.10.0"},
		},
		"own tensors come first, also embedded ones": {
			model: &struct {
				First *nn.Linear
				base
				*nn.Linear
				*tree
				Last T
			}{First: dense(), base: base{Head: dense(), Scale: weight()}, Linear: dense(), Last: weight()},
			parameters: []string{"scale", "weight", "last", "first.weight", "head.weight"},
		},
		"tags": {
			model: &struct {
				A       T            `nn:"other.name"`
				B       T            `nn:"count,buffer"`
				C       T            `nn:",buffer,nonpersistent"`
				Skipped T            `nn:"-"`
				cache   T            `nn:"-"`
				Teacher *nn.Linear   `nn:",buffer"`
				Flat    []*nn.Linear `nn:",inline"`
				base    `nn:"named"`
			}{weight(), weight(), weight(), weight(), weight(), dense(), []*nn.Linear{dense()}, base{Scale: weight()}},
			parameters: []string{"other.name", "0.weight", "named.scale"},
			buffers:    []string{"count", "c", "teacher.weight"},
			saved:      []string{"other.name", "0.weight", "named.scale", "count", "teacher.weight"},
		},
		"ties": {
			model:      newTiedModel(),
			parameters: []string{"embed.weight", "norm.weight", "norm.bias", "head.bias"},
			buffers:    []string{"mask", "norm.running_mean", "norm.running_var", "norm.num_batches_tracked"},
			saved: []string{
				"embed.weight", "norm.weight", "norm.bias", "head.weight", "head.bias", "norm.running_mean", "norm.running_var", "norm.num_batches_tracked",
			},
		},
		"two handles of one tensor": {
			model:      &struct{ A, B T }{pointed.Weight, pointed.Weight.Contiguous()},
			parameters: []string{"a"}, saved: []string{"a", "b"},
		},
		"a cycle":                    {model: pointed, parameters: []string{"weight", "leaf.weight"}},
		"a cycle through a value":    {model: byValue, parameters: []string{"root.weight", "root.leaf.weight"}},
		"a cycle through embedding":  {model: embedded, parameters: []string{"weight", "leaf.weight"}},
		"a slice that holds itself":  {model: &struct{ Loop []any }{loop}, parameters: []string{"loop.0"}},
		"a hidden cycle":             {model: &struct{ loop []any }{emptyLoop}},
		"unsigned map keys":          {model: &struct{ M map[uint8]T }{map[uint8]T{10: weight(), 2: weight()}}, parameters: []string{"m.2", "m.10"}},
		"a model that holds nothing": {model: &struct{}{}},
		"fields with no tensors": {model: &struct {
			Log       *slog.Logger
			Ctx       context.Context
			Rates     map[float64]any
			generator *torch.Generator
			act       nn.Layer
			t         *testing.T
		}{slog.Default(), t.Context(), map[float64]any{0.5: "half"}, torch.NewGenerator(torch.CPU, 1), nn.NewReLU(), t}},
	} {
		t.Run(name, func(t *testing.T) {
			assert.Equal(t, fmt.Sprint(c.parameters), fmt.Sprint(names(nn.Parameters(c.model))))
			assert.Equal(t, fmt.Sprint(c.buffers), fmt.Sprint(names(nn.Buffers(c.model))))
			if c.saved == nil {
				c.saved = c.parameters
			}
			assert.ElementsMatch(t, c.saved, slices.Collect(maps.Keys(nn.StateDict(c.model))))

			original, copied := nn.StateDict(c.model), nn.StateDict(nn.Clone(c.model))
			oracle.EqualDicts(t, original, copied)
			assert.Equal(t, fmt.Sprint(c.parameters), fmt.Sprint(names(nn.Parameters(nn.Clone(c.model)))))
			for key := range original {
				assert.NotSame(t, original[key], copied[key], key)
			}
		})
	}
}

func TestBadModelsAreRefused(t *testing.T) {
	type T = *torch.Tensor
	type inner struct{ Part any }
	freed := weight()
	freed.Free()
	for _, c := range []struct {
		model any
		want  string
	}{
		{nil, "a model is a pointer to a struct"},
		{"classifier", "nn.Match gives the modules"},
		{*dense(), "not a nn.Linear"},
		{weight(), "not a *torch.Tensor"},
		{(*nn.Linear)(nil), "the model is a nil *nn.Linear"},
		{&struct{ scale T }{weight()}, "field scale of"},
		{&struct{ filledLater []T }{}, "field filledLater of"},
		{&struct{ drop *nn.Dropout }{nn.NewDropout(0.1)}, "field drop of"},
		{&struct{ layers []nn.Layer }{[]nn.Layer{nn.NewSequential(dense())}}, "field layers of"},
		{&struct{ Deep *struct{ part *inner } }{&struct{ part *inner }{&inner{dense()}}}, "field part of"},
		{&struct{ byName map[string]any }{map[string]any{"a": weight()}}, "field byName of"},
		{&struct{ Value torch.Tensor }{}, `"value" holds a torch.Tensor`},
		{&struct{ FC1, Fc1 T }{weight(), weight()}, `two tensors have the key "fc1"`},
		{&struct{ Computed T }{weight().MulScalar(2)}, `"computed" is computed from other tensors`},
		{&struct{ Gone T }{freed}, `"gone": `},
		{&struct{ ByRate map[float64]T }{map[float64]T{1: weight()}}, "use string or integer keys"},
		{&struct{ Parts map[string]nn.Dropout }{map[string]nn.Dropout{"a": {}}}, `"parts.a" is held by value`},
		{&struct {
			A T `nn:"buffer"`
		}{}, `put a comma first, as in nn:",buffer"`},
		{&struct {
			A T `nn:",frozen"`
		}{}, "unknown word"},
		{&struct {
			A T `nn:",inline"`
		}{}, "suits neither a tensor"},
	} {
		assert.ErrorContains(t, torch.Try(func() { nn.Parameters(c.model) }), c.want, c.want)
	}
}

func TestModulesComeOnceEach(t *testing.T) {
	shared := dense()
	model := &struct {
		Config struct{ Width int }
		*nn.BatchNorm
		Body  *nn.Sequential
		Again *nn.Linear
		Value nn.Dropout
	}{BatchNorm: nn.NewBatchNorm(2), Body: nn.NewSequential(shared, nn.NewReLU(), nn.NewMaxPool1d(2)), Again: shared}
	var got []string
	for name, module := range nn.Modules(model) {
		if module != any(model) {
			got = append(got, fmt.Sprintf("%s %T", name, module))
		}
	}
	assert.Equal(t, []string{" *nn.BatchNorm", "body *nn.Sequential", "body.0 *nn.Linear", "body.1 nn.Func", "body.2 *nn.Pool", "value *nn.Dropout"}, got)
	for name, module := range nn.Modules(model) {
		assert.Equal(t, []any{"", model}, []any{name, module})
		break
	}
}

func TestModesReachEveryPart(t *testing.T) {
	model := &struct {
		base
		Parts map[string]nn.Layer
	}{Parts: map[string]nn.Layer{"drop": nn.NewDropout(0.5)}}
	drop := model.Parts["drop"].(*nn.Dropout)
	modes := func() [2]bool { return [2]bool{model.Training(), drop.Training()} }
	assert.Equal(t, [2]bool{true, true}, modes())
	nn.Eval(model)
	assert.Equal(t, [2]bool{false, false}, modes())
	nn.Train(nn.Clone(model))
	assert.Equal(t, [2]bool{false, false}, modes())
	nn.Train(drop)
	assert.Equal(t, [2]bool{false, true}, modes())
}

func TestOwnTensorsOutliveTheirScope(t *testing.T) {
	var parameter, buffer *torch.Tensor
	torch.Scope(func() {
		parameter, buffer = nn.NewParameter(weight().OnesLike().MulScalar(2)), nn.NewBuffer(weight())
	})
	assert.Equal(t, []float32{2, 2}, torch.ToSlice[float32](parameter))
	assert.True(t, parameter.RequiresGrad() && parameter.IsLeaf())
	assert.False(t, buffer.RequiresGrad())
}

func TestToWorksInPlace(t *testing.T) {
	model := newTiedModel()
	model.backward()
	handle := model.Embed.Weight
	wantWeight, wantGrad := handle.Detach().To(torch.Float64), handle.Grad().To(torch.Float64)
	requireNoLeak(t, func() { nn.To(model, torch.Float64, torch.CPU) })

	assert.Same(t, handle, model.Head.Weight)
	oracle.Equal(t, wantWeight, handle)
	oracle.Equal(t, wantGrad, handle.Grad())
	assert.Equal(t, torch.Float64, model.Mask.DType())
	assert.Equal(t, torch.Int64, model.Norm.NumBatchesTracked.DType())
	model.backward()
	oracle.Close(t, wantGrad.MulScalar(2), handle.Grad(), 1e-3)

	conv := nn.NewConv2d(3, 4, 2)
	nn.To(conv, torch.ChannelsLast)
	assert.Equal(t, []int{12, 1, 6, 3}, conv.Weight.Strides())
}

func TestFreezingAndCounting(t *testing.T) {
	model := newTiedModel()
	model.backward()
	assert.Equal(t, nn.ParameterCount{Trainable: 26, Total: 26}, nn.CountParameters(model))
	nn.Freeze(model.Embed)
	assert.Equal(t, "11 of 26 parameters are trainable (42.31%)", nn.CountParameters(model).String())
	model.backward()
	assert.Nil(t, model.Head.Weight.Grad())
	assert.NotNil(t, model.Head.Bias.Grad())

	copied := nn.Clone(model)
	assert.Same(t, copied.Embed.Weight, copied.Head.Weight)
	assert.Nil(t, copied.Head.Bias.Grad())
	nn.Unfreeze(model)
	assert.Equal(t, 1.0, nn.CountParameters(model).Share())
	assert.Equal(t, 11, nn.CountParameters(copied).Trainable)

	codes := &struct{ Codes *torch.Tensor }{torch.Arange(4)}
	nn.Unfreeze(codes)
	assert.Equal(t, nn.ParameterCount{Total: 4}, nn.CountParameters(codes))
	assert.Equal(t, "0 of 0 parameters are trainable (0%)", nn.CountParameters(nn.NewDropout(0)).String())
}

func TestSparseWeightsCanBeFound(t *testing.T) {
	assert.True(t, nn.NewEmbedding(2, 2, nn.WithSparse(true)).Sparse())
	assert.True(t, nn.NewEmbeddingBag(2, 2, nn.WithSparse(true)).Sparse())
	assert.False(t, nn.NewEmbedding(2, 2).Sparse())
	assert.False(t, nn.NewEmbeddingBag(2, 2).Sparse())
}

func TestSequentialFreesOnlyWhatItsLayersMade(t *testing.T) {
	x, owned := torch.Ones([]int{2}), weight()
	var seen tensors
	alive := func(t *torch.Tensor) bool { return torch.Try(func() { t.Dim() }) == nil }
	spy := nn.Func(func(x *torch.Tensor) *torch.Tensor {
		for _, earlier := range seen {
			assert.Equal(t, earlier == owned, alive(earlier))
		}
		seen = append(seen, x)
		return x.Neg()
	})
	constant := nn.Func(func(*torch.Tensor) *torch.Tensor { return owned })
	y := nn.NewSequential(nn.NewReLU(), spy, spy, constant, spy, spy).Forward(x)
	require.Len(t, seen, 4)
	oracle.Equal(t, owned, y)
	assert.True(t, alive(x))
}
