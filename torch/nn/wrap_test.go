package nn_test

import (
	"fmt"
	"maps"
	"runtime"
	"runtime/debug"
	"slices"
	"testing"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

type mixer struct {
	nn.Hooks
	Up, Down *nn.Linear
}

func (m *mixer) Forward(x *torch.Tensor) *torch.Tensor { return m.Run(x, m.forward) }

func (m *mixer) forward(x *torch.Tensor) *torch.Tensor {
	return x.Add(m.Down.Forward(m.Up.Forward(x).GELU()))
}

// tower has no Hooks.
type tower struct {
	Blocks []*mixer
	Head   *nn.Sequential
}

func newTower(blocks int) *tower {
	m := &tower{}
	for range blocks {
		m.Blocks = append(m.Blocks, &mixer{Up: nn.NewLinear(4, 8), Down: nn.NewLinear(8, 4)})
	}
	m.Head = nn.NewSequential(nn.NewReLU(), nn.NewLinear(4, 2))
	return m
}

func (m *tower) Forward(x *torch.Tensor) *torch.Tensor {
	for _, b := range m.Blocks {
		x = b.Forward(x)
	}
	return m.Head.Forward(x)
}

// lowRank is an adapter with layers, a mode and a pointer back to its module.
type lowRank struct {
	Base *nn.Linear
	A, B *nn.Linear
	Drop *nn.Dropout
}

func newLowRank(_ string, module any) nn.Wrapper {
	base, ok := module.(*nn.Linear)
	if !ok {
		return nil
	}
	noBias := nn.WithBias(false)
	return &lowRank{base, nn.NewLinear(base.Weight.Size(1), 2, noBias), nn.NewLinear(2, base.Weight.Size(0), noBias), nn.NewDropout(0.5)}
}

func (l *lowRank) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor {
	return next(x).Add(l.B.Forward(l.A.Forward(l.Drop.Forward(x))))
}

// biasOnly replaces its layer's arithmetic.
type biasOnly struct{ Layer *nn.Linear }

func (b biasOnly) Wrap(x *torch.Tensor, _ nn.Func) *torch.Tensor { return x.Add(b.Layer.Bias) }

func scaleBy(factor float64) nn.WrapperFunc {
	return func(x *torch.Tensor, next nn.Func) *torch.Tensor { return next(x).MulScalar(factor) }
}

func pathsOf(model any) (paths []string) {
	for path := range nn.Modules(model) {
		paths = append(paths, path)
	}
	return paths
}

func TestPatternsChooseModules(t *testing.T) {
	for pattern, want := range map[string][]string{
		"blocks.*":            {"blocks.0", "blocks.1"},
		"blocks.*.up":         {"blocks.0.up", "blocks.1.up"},
		"blocks.1.*":          {"blocks.1.up", "blocks.1.down"},
		"**.d*":               {"blocks.0.down", "blocks.1.down"},
		"blocks.0.{up,down}":  {"blocks.0.up", "blocks.0.down"},
		"*":                   {"head"},
		"head.**":             {"head.0", "head.1", "head"},
		"blocks.[0-0].{up,x}": {"blocks.0.up"},
	} {
		model := newTower(2)
		var ran []string
		remove := nn.OnForward(model, pattern, func(path string, _, _ *torch.Tensor) { ran = append(ran, path) })
		model.Forward(torch.Ones([]int{1, 4}))
		assert.Equal(t, want, ran, pattern)
		remove()
		remove()
		model.Forward(torch.Ones([]int{1, 4}))
		assert.Equal(t, want, ran, "%s, removed", pattern)
	}
}

func TestForwardHooksSeeWhatPyTorchsDo(t *testing.T) {
	py := oracle.Run(t, `
		torch.manual_seed(1)
		m = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Sequential(nn.LayerNorm(4), nn.PReLU()))
		seen = {}
		for name, part in m.named_modules():
			part.register_forward_hook(lambda _, x, y, name=name: seen.update({"in " + name: x[0], "out " + name: y}))
		m(torch.randn(2, 3))`, nil)
	torch.ManualSeed(1)
	model := nn.NewSequential(nn.NewLinear(3, 4), nn.NewReLU(), nn.NewSequential(nn.NewLayerNorm(4), nn.NewPReLU(1)))
	before := pathsOf(model)
	seen := map[string]*torch.Tensor{}
	nn.OnForward(model, "**", func(path string, input, output *torch.Tensor) {
		seen["in "+path], seen["out "+path] = input.Detach().Keep(), output.Keep()
	})
	model.Forward(torch.Randn([]int{2, 3})).Free()
	oracle.CloseDicts(t, py.Dict("seen"), seen, 1e-6)
	assert.Equal(t, before, pathsOf(model))
}

func TestWrappersNestInTheOrderOfAttachment(t *testing.T) {
	x, layer := torch.Randn([]int{1, 2}), nn.NewLinear(2, 2)
	plain := layer.Forward(x)
	removeDouble := nn.Wrap(layer, "", scaleBy(2))
	nn.Wrap(layer, "", nn.WrapperFunc(func(x *torch.Tensor, next nn.Func) *torch.Tensor { return next(x).AddScalar(1) }))
	oracle.Equal(t, plain.MulScalar(2).AddScalar(1), layer.Forward(x))

	removeInner := nn.Wrap(layer, "", biasOnly{layer}, nn.WithInnermost(true))
	nn.Wrap(layer, "", biasOnly{layer}, nn.WithInnermost(true))
	oracle.Equal(t, x.Add(layer.Bias).MulScalar(2).AddScalar(1), layer.Forward(x))
	removeInner()
	removeDouble()
	oracle.Equal(t, plain.AddScalar(1), layer.Forward(x), "the repeated wrapper added nothing")
}

func TestAWrappersTensorsBelongToItsModule(t *testing.T) {
	model, x := newTower(1), torch.Randn([]int{3, 4})
	nn.Freeze(model)
	remove := nn.WrapEach(model, "blocks.**", newLowRank)
	assert.Equal(t, []string{
		"blocks.0.up.weight", "blocks.0.up.bias", "blocks.0.up.a.weight", "blocks.0.up.b.weight",
		"blocks.0.down.weight", "blocks.0.down.bias", "blocks.0.down.a.weight", "blocks.0.down.b.weight",
		"head.1.weight", "head.1.bias",
	}, names(nn.Parameters(model)))

	model.Forward(x).Sum().Backward()
	for _, p := range nn.Parameters(model) {
		assert.Equal(t, p.Tensor.RequiresGrad(), p.Tensor.Grad() != nil, p.Name)
	}
	assert.Equal(t, 48, nn.CountParameters(model).Trainable)

	nn.Eval(model)
	nn.To(model, torch.Float64)
	x = x.To(torch.Float64)
	oracle.Equal(t, model.Forward(x), model.Forward(x), "the adapter's dropout is off")
	other := newTower(1)
	nn.WrapEach(other, "blocks.**", newLowRank)
	nn.Eval(other)
	nn.To(other, torch.Float64)
	require.NoError(t, nn.LoadStateDict(other, nn.StateDict(model)))
	oracle.Equal(t, model.Forward(x), other.Forward(x))

	remove()
	assert.Len(t, nn.StateDict(model), 6)
}

func TestCloneTakesTheWrappersOfTheModelAndNotOfTheRun(t *testing.T) {
	type model struct {
		Pointer *nn.Linear
		Value   nn.Linear
		Values  []nn.Linear
		Chain   *nn.Sequential
		Chains  []nn.Sequential
	}
	linear := func() *nn.Linear { return nn.NewLinear(2, 2) }
	original := &model{linear(), *linear(), []nn.Linear{*linear()}, nn.NewSequential(nn.NewReLU()), []nn.Sequential{{}}}
	removeOwn := nn.WrapEach(original, "**", func(_ string, module any) nn.Wrapper {
		switch module := module.(type) {
		case *nn.Linear:
			return biasOnly{module}
		case *nn.Sequential, nn.Func:
			return scaleBy(2)
		}
		return nil
	})
	nn.Wrap(original, "{pointer,chain}", scaleBy(100), nn.WithCloned(false))

	clone := nn.Clone(original)
	removeOwn()
	for _, p := range nn.Parameters(clone) {
		nn.InitConstant(p.Tensor, 5)
	}
	x := torch.Ones([]int{2})
	for i, test := range []struct {
		layer nn.Layer
		want  float64
	}{{clone.Pointer, 6}, {&clone.Value, 6}, {&clone.Values[0], 6}, {clone.Chain, 4}, {&clone.Chains[0], 2}, {original.Chain, 100}} {
		oracle.Equal(t, x.MulScalar(test.want), test.layer.Forward(x), i)
	}
	assert.Equal(t, names(nn.Parameters(original)), names(nn.Parameters(clone)))
}

func TestAModuleWithTwoPathsIsWrappedOnce(t *testing.T) {
	type embedding struct{ *nn.Linear }
	shared, x := nn.NewLinear(2, 2), torch.Ones([]int{2})
	model := &struct {
		First, Second *nn.Linear
		Outer         *embedding
	}{shared, shared, &embedding{nn.NewLinear(2, 2)}}
	plain, outer := shared.Forward(x), model.Outer.Forward(x)
	nn.Wrap(model, "*", scaleBy(2))
	nn.Wrap(model, "second", scaleBy(4))
	oracle.Equal(t, plain.MulScalar(8), shared.Forward(x))
	oracle.Equal(t, outer.MulScalar(2), model.Outer.Forward(x))
}

func TestAWrapperReplacesEachUseOfTheFirstInput(t *testing.T) {
	attention, x, memory := nn.NewMultiheadAttention(4, 2), torch.Randn([]int{3, 4}), torch.Randn([]int{5, 4})
	negated := x.Neg()
	self, cross := attention.Forward(negated, negated, negated), attention.Forward(negated, memory, memory)
	nn.Wrap(attention, "", nn.WrapperFunc(func(x *torch.Tensor, next nn.Func) *torch.Tensor { return next(x.Neg()) }))
	oracle.Equal(t, self, attention.Forward(x, x, x))
	oracle.Equal(t, cross, attention.Forward(x, memory, memory))
}

func TestRunFreesItsTemporaries(t *testing.T) {
	block, x := newTower(1).Blocks[0], torch.Ones([]int{1, 4})
	requireNoLeak(t, func() { block.Forward(x).Free() })
	nn.Wrap(block, "**", scaleBy(2))
	requireNoLeak(t, func() { block.Forward(x).Free() })
}

func TestAWrappedSequentialCanBeCollected(t *testing.T) {
	model := newTower(1)
	nn.Recompute(model, "head")
	nn.Wrap(model, "head", scaleBy(2))
	head := weak.Make(model.Head)
	runtime.GC()
	assert.Nil(t, head.Value())
}

type hiddenGain struct{ gain *torch.Tensor }

func (h *hiddenGain) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor { return next(x).Mul(h.gain) }

type secondWeight struct{ Weight *torch.Tensor }

func (s *secondWeight) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor {
	return next(x).Mul(s.Weight)
}

func TestWrappingMistakesAreErrorsThatChangeNothing(t *testing.T) {
	model, x := newTower(2), torch.Ones([]int{1, 4})
	plain, keys := model.Forward(x), slices.Sorted(maps.Keys(nn.StateDict(model)))
	skipping := nn.WrapperFunc(func(x *torch.Tensor, _ nn.Func) *torch.Tensor { return x })
	for message, mistake := range map[string]func(){
		`no module fits "block.*"; the paths are "", "blocks.*", "blocks.*.up", "blocks.*.down", "head", "head.*"`: func() {
			nn.Wrap(model, "block.*", scaleBy(2))
		},
		`Recompute: no module fits "blocks"`:    func() { nn.Recompute(model, "blocks") },
		`"blocks.{0" is not a valid pattern`:    func() { nn.Wrap(model, "blocks.{0", scaleBy(2)) },
		"a *nn_test.tower, takes no wrappers":   func() { nn.Wrap(model, "**", scaleBy(2)) },
		"the wrapper is nil":                    func() { nn.Wrap(model, "head", nil) },
		"does not take WithBias":                func() { nn.Wrap(model, "head", scaleBy(2), nn.WithBias(true)) },
		"returned nil for all 2 modules":        func() { nn.WrapEach(model, "blocks.*", newLowRank) },
		"would share the state":                 func() { nn.Wrap(model, "blocks.*", &secondWeight{weight()}) },
		"field gain of nn_test.hiddenGain":      func() { nn.Wrap(model, "head.1", &hiddenGain{weight()}) },
		`two tensors have the key "head.1.weig`: func() { nn.Wrap(model, "head.1", &secondWeight{weight()}) },
		"only in a field or element of type": func() {
			nn.Wrap(&struct {
				nn.Mode
				Act nn.Func
			}{Act: nn.NewReLU()}, "act", scaleBy(2))
		},
		"GRU: a wrapper did not call next": func() {
			gru := nn.NewGRU(4, 4)
			nn.Wrap(gru, "", skipping)
			gru.Forward(x, nil)
		},
	} {
		require.ErrorContains(t, torch.Try(mistake), message)
		oracle.Equal(t, plain, model.Forward(x), message)
		assert.Equal(t, keys, slices.Sorted(maps.Keys(nn.StateDict(model))), message)
	}
}

// gated reads a second tensor, and has a second result.
type gated struct {
	nn.Hooks
	Layer *nn.Linear
	Norm  *nn.BatchNorm
	runs  int
}

func (g *gated) Forward(x, gate *torch.Tensor) (y, penalty *torch.Tensor) {
	outputs := g.RunAll(tensors{x, gate, nil}, func(in tensors) tensors {
		g.runs++
		y := nn.Drop(g.Norm.Forward(g.Layer.Forward(in[0])), 0.2, true).Mul(in[1]).Tanh()
		return tensors{y, y.Square().Mean()}
	})
	return outputs[0], outputs[1]
}

func TestRecomputeOutlivesTheScopeOfItsInputs(t *testing.T) {
	plain := &gated{Layer: nn.NewLinear(4, 4), Norm: nn.NewBatchNorm(4, nn.WithCumulativeAverage())}
	step := func(model *gated) map[string]*torch.Tensor {
		torch.ManualSeed(1)
		torch.Tidy(func() *torch.Tensor {
			y, penalty := model.Forward(torch.Randn([]int{5, 4}), torch.Rand([]int{4}))
			return y.Sum().Add(penalty)
		}).Backward()
		results := nn.StateDict(model)
		for _, p := range nn.Parameters(model) {
			results["gradient of "+p.Name] = p.Tensor.Grad()
		}
		return results
	}
	recomputed := nn.Clone(plain)
	nn.Recompute(recomputed, "")
	clone := nn.Clone(recomputed)
	want := step(plain)
	oracle.EqualDicts(t, want, step(recomputed))
	oracle.EqualDicts(t, want, step(clone))
	assert.Equal(t, []int{1, 2, 2}, []int{plain.runs, recomputed.runs, clone.runs})
}

func TestRecomputeHoldsLess(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	x := torch.Randn([]int{16384, 4})
	held := func(options ...nn.Option) int64 {
		model := newTower(4)
		if options != nil {
			nn.Recompute(model, "blocks.*", options...)
		}
		var before int64
		torch.Scope(func() {
			torch.Tidy(func() *torch.Tensor { return model.Forward(x).Sum() })
			before = torch.LiveBytes()
		})
		after := torch.LiveBytes()
		runtime.KeepAlive(model)
		return (before - after) / (16384 * 4 * 4)
	}
	// In units of x. A block's graph holds its input and two tensors of twice that size, of which the
	// first is a product. The model's input is not counted, and the head holds one more.
	assert.Equal(t, "20 12 4", fmt.Sprint(held(), held(nn.WithKeepProducts(true)), held(nn.WithKeepProducts(false))))
}
