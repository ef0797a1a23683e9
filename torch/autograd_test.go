package torch_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

func TestHooksMatchPyTorch(t *testing.T) {
	x := leaf(2, 3)
	py := oracle.Run(t, `
		x.register_hook(lambda g: g + 1)
		x.register_hook(lambda g: g * 3)
		a, b = x.exp().unbind()
		b.register_hook(lambda g: -g)
		b.retain_grad()
		(a * b).sum().backward()`, oracle.Vars{"x": x})
	x.RegisterHook(func(g *torch.Tensor) *torch.Tensor { return g.AddScalar(1) })
	x.RegisterHook(func(*torch.Tensor) *torch.Tensor { return nil })
	remove := x.RegisterHook(func(g *torch.Tensor) *torch.Tensor { return g.MulScalar(100) })
	x.RegisterHook(func(g *torch.Tensor) *torch.Tensor { return g.MulScalar(3) })
	remove()
	remove()
	rows := x.Exp().Unbind(0)
	rows[1].RegisterHook(func(g *torch.Tensor) *torch.Tensor { return g.Neg() })
	rows[1].RetainGrad()
	rows[0].Mul(rows[1]).Sum().Backward()
	oracle.Equal(t, py.Tensor("x.grad"), x.Grad())
	oracle.Equal(t, py.Tensor("b.grad"), rows[1].Grad())
}

func TestAHookMayRemoveItselfAndAddAnother(t *testing.T) {
	x := leaf()
	var calls []string
	var remove func()
	remove = x.RegisterHook(func(*torch.Tensor) *torch.Tensor {
		remove()
		x.RegisterHook(func(*torch.Tensor) *torch.Tensor { calls = append(calls, "second"); return nil })
		calls = append(calls, "first")
		return nil
	})
	for range 3 {
		x.Exp().Backward()
	}
	assert.Equal(t, []string{"first", "second", "second"}, calls)
}

func TestHooksLeakNothing(t *testing.T) {
	parameter := leaf(1000)
	assertNoLeak(t, func(captured *[64]byte) {
		hook := func(g *torch.Tensor) *torch.Tensor { captured[0]++; return g.Neg() }
		defer parameter.RegisterHook(hook)()
		y := parameter.Exp()
		y.RegisterHook(hook)
		torch.Grad(tensors{y.Sum()}, tensors{parameter})
		assert.EqualValues(t, 2, captured[0])
	})
	parameter.Free()
}

func TestAutogradMistakesAreErrors(t *testing.T) {
	hooked := func(hook func(*torch.Tensor) *torch.Tensor) func() {
		return func() { x := leaf(2); x.RegisterHook(hook); x.Sum().Backward() }
	}
	for want, f := range map[string]func(){
		"the hook is nil":           hooked(nil),
		"panicked: in a hook":       hooked(func(*torch.Tensor) *torch.Tensor { panic("in a hook") }),
		"a hook returned Float[]":   hooked(func(g *torch.Tensor) *torch.Tensor { return g.Sum() }),
		"takes no hook":             func() { torch.Ones(nil).RegisterHook(func(g *torch.Tensor) *torch.Tensor { return g }) },
		"only for scalar outputs":   func() { leaf(2).Exp().Backward() },
		"does not require grad":     func() { torch.Ones(nil).Backward() },
		"a second time":             func() { y := leaf().Exp(); y.Backward(); y.Backward() },
		"modified by an inplace":    func() { leaf().Exp().AddScalarInPlace(1).Backward() },
		"not have been used":        func() { torch.Grad(tensors{leaf().Exp()}, tensors{leaf()}) },
		"at least one of each":      func() { torch.Grad(nil, nil) },
		"got nil":                   func() { torch.Grad(tensors{nil}, tensors{leaf()}) },
		"2 gradients":               func() { leaf().Exp().Backward(torch.OutputGrads(leaf(), leaf())) },
		"the gradient is Float[3]":  func() { leaf(2).SetGrad(leaf(3)) },
		"only floating-point":       func() { torch.Arange(3).SetRequiresGrad(true) },
		"Inference tensors cannot":  func() { var x *torch.Tensor; torch.InferenceMode(func() { x = torch.Ones(nil) }); x.Mul(leaf()) },
		"leaf Variable that requir": func() { leaf().AddScalarInPlace(1) },
	} {
		assert.ErrorContains(t, torch.Try(f), want)
	}
}

func TestGradOptions(t *testing.T) {
	x, unused := torch.FromSlice([]float64{1, 2}).SetRequiresGrad(true), leaf()
	y, seed := x.PowScalar(3), torch.FromSlice([]float64{1, 10})
	y.Backward(torch.OutputGrads(seed), torch.RetainGraph())
	assert.Equal(t, []float64{3, 120}, torch.ToSlice[float64](x.Grad()))
	grads := torch.Grad(tensors{y.Sum()}, tensors{x, unused}, torch.CreateGraph(), torch.AllowUnused())
	assert.Nil(t, grads[1])
	assert.Equal(t, []float64{6, 12}, torch.ToSlice[float64](torch.Grad(tensors{grads[0].Sum()}, tensors{x})[0]))
	x.SetGrad(nil)
	assert.Nil(t, x.Grad())
}
