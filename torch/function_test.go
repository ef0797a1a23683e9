package torch_test

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

type (
	tensors = []*torch.Tensor
	pass    = *torch.FunctionContext
)

func leaf(shape ...int) *torch.Tensor { return torch.Randn(shape).SetRequiresGrad(true) }

// productAndExp is (x, nil, y) -> (x*y, nil, exp(x)).
var productAndExp = torch.Function{
	Forward: func(ctx pass, in tensors) tensors {
		exp := in[0].Exp()
		ctx.Save(in[0], nil)
		ctx.Save(in[2], exp)
		return tensors{in[0].Mul(in[2]), nil, exp}
	},
	Backward: func(ctx pass, g tensors) tensors {
		s := ctx.Saved()
		return tensors{g[0].Mul(s[2]).Add(g[2].Mul(s[3])), s[1], g[0].Mul(s[0])}
	},
}

func identity(backward func(pass, tensors) tensors) torch.Function {
	return torch.Function{Forward: func(_ pass, in tensors) tensors { return in }, Backward: backward}
}

func TestFunctionGradientsOfTwoOrdersMatchPyTorch(t *testing.T) {
	x, y := leaf(5), leaf(5)
	out := productAndExp.Apply(x, nil, y)
	require.Nil(t, out[1])
	first := torch.Grad(tensors{out[0].Mul(out[2]).Sum()}, tensors{x, y}, torch.CreateGraph())
	first[0].Mul(first[1]).Sum().Backward()
	py := oracle.Run(t, `
		class Fn(torch.autograd.Function):
			@staticmethod
			def forward(ctx, x, y):
				exp = x.exp()
				ctx.save_for_backward(x, y, exp)
				return x * y, exp
			@staticmethod
			def backward(ctx, a, b):
				x, y, exp = ctx.saved_tensors
				return a * y + b * exp, a * x
		a, b = Fn.apply(x, y)
		first = torch.autograd.grad((a * b).sum(), (x, y), create_graph=True)
		(first[0] * first[1]).sum().backward()`, oracle.Vars{"x": x, "y": y})
	for expression, got := range map[string]*torch.Tensor{
		"a": out[0], "b": out[2], "first[0]": first[0], "first[1]": first[1], "x.grad": x.Grad(), "y.grad": y.Grad(),
	} {
		oracle.Equal(t, py.Tensor(expression), got, expression)
	}
}

func TestFunctionSeesWhichGradientsAreThereAndNeeded(t *testing.T) {
	for _, nilGrads := range []bool{false, true} {
		x, y := leaf(2), leaf(2)
		needs := func(ctx pass) []bool {
			return []bool{ctx.NeedsInputGrad(0), ctx.NeedsInputGrad(1), ctx.NeedsInputGrad(2), ctx.NeedsInputGrad(3)}
		}
		out := torch.Function{
			NilGrads: nilGrads,
			Forward: func(ctx pass, in tensors) tensors {
				assert.False(t, torch.IsGradEnabled())
				assert.Equal(t, []bool{true, false, false, true}, needs(ctx))
				mask := in[0].Sign()
				ctx.MarkNonDifferentiable(mask)
				return tensors{in[0].Clone(), in[3].Clone(), mask}
			},
			Backward: func(ctx pass, g tensors) tensors {
				assert.Equal(t, []bool{true, false, false, false}, needs(ctx))
				if assert.Equal(t, nilGrads, g[1] == nil) && !nilGrads {
					assert.Equal(t, []float32{0, 0}, torch.ToSlice[float32](g[1]))
				}
				return tensors{g[0], nil, nil, nil}
			},
		}.Apply(x, nil, torch.Ones([]int{2}), y)
		assert.False(t, out[2].RequiresGrad())
		assert.Equal(t, []float32{1, 1}, torch.ToSlice[float32](torch.Grad(tensors{out[0].Sum()}, tensors{x})[0]))
	}
}

func TestFunctionMayWorkInPlace(t *testing.T) {
	x := leaf(2)
	y := x.Clone()
	torch.Function{
		Forward: func(ctx pass, in tensors) tensors {
			ctx.MarkDirty(in[0].MulScalarInPlace(2))
			return in
		},
		Backward: func(_ pass, g tensors) tensors { return tensors{g[0].MulScalar(2)} },
	}.Apply(y)
	y.Sum().Backward()
	assert.Equal(t, []float32{2, 2}, torch.ToSlice[float32](x.Grad()))
}

func TestFunctionFailuresAreErrors(t *testing.T) {
	for want, f := range map[string]torch.Function{
		"needs both":             {},
		"panicked: in forward":   {Forward: func(pass, tensors) tensors { panic("in forward") }, Backward: productAndExp.Backward},
		"panicked: in backward":  identity(func(pass, tensors) tensors { panic("in backward") }),
		"index out of range [7]": identity(func(_ pass, g tensors) tensors { return tensors{g[7]} }),
		"0 gradients for 1":      identity(func(pass, tensors) tensors { return nil }),
		"invalid gradient":       identity(func(pass, tensors) tensors { return tensors{torch.Ones([]int{3})} }),
		"only during Forward":    identity(func(ctx pass, g tensors) tensors { ctx.Save(g[0]); return g }),
		"freed tensor":           identity(func(_ pass, g tensors) tensors { g[0].Free(); return g }),
	} {
		assert.ErrorContains(t, torch.Try(func() { f.Apply(leaf(2))[0].Sum().Backward() }), want)
		assert.True(t, torch.IsGradEnabled())
	}
	cancelled := identity(func(pass, tensors) tensors { panic(context.Canceled) })
	assert.ErrorIs(t, torch.Try(func() { cancelled.Apply(leaf(2))[0].Sum().Backward() }), context.Canceled)
}

// collect releases what earlier tests left, so that counts hold still.
func collect() {
	for last := -1; last != torch.LiveTensors(); { // a closure that one round releases may hold more
		last = torch.LiveTensors()
		native.Collect()
		native.Collect()
	}
}

// assertNoLeak runs body in a scope, and checks that no tensor is left and that nothing still refers
// to the value that body was given.
func assertNoLeak(t *testing.T, body func(captured *[64]byte)) {
	t.Helper()
	collect()
	handles, bytes := torch.LiveTensors(), torch.LiveBytes()
	var collected atomic.Bool
	torch.Scope(func() {
		captured := new([64]byte)
		runtime.AddCleanup(captured, func(flag *atomic.Bool) { flag.Store(true) }, &collected)
		body(captured)
	})
	assert.LessOrEqual(t, torch.LiveTensors(), handles)
	assert.LessOrEqual(t, torch.LiveBytes(), bytes)
	assert.Eventually(t, func() bool { native.Collect(); return collected.Load() }, time.Minute, time.Millisecond, "a closure leaked")
}

func TestFunctionLeaksNothing(t *testing.T) {
	for name, use := range map[string]func(out *torch.Tensor){
		"unused":          func(*torch.Tensor) {},
		"backward":        func(out *torch.Tensor) { out.Sum().Backward() },
		"failed backward": func(out *torch.Tensor) { assert.Error(t, torch.Try(func() { out.Backward() })) },
	} {
		t.Run(name, func(t *testing.T) {
			assertNoLeak(t, func(captured *[64]byte) {
				f := productAndExp
				f.Backward = func(ctx pass, g tensors) tensors { captured[0]++; return productAndExp.Backward(ctx, g) }
				use(f.Apply(leaf(1000), nil, leaf(1000))[2])
			})
		})
	}
}
