package torch_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

type layer = func(*torch.Tensor) *torch.Tensor

func block(w *torch.Tensor) layer {
	return func(x *torch.Tensor) *torch.Tensor {
		h := aten.Dropout(x.MatMul(w).GELU(), 0.3, true).Tanh()
		return productAndExp.Apply(h, nil, h)[0].MatMul(w).Add(x)
	}
}

func chain(layers ...layer) layer {
	return func(x *torch.Tensor) *torch.Tensor {
		for _, l := range layers {
			x = l(x)
		}
		return x
	}
}

func checkpointed(l layer) layer {
	return func(x *torch.Tensor) *torch.Tensor { return torch.Checkpoint(l, x) }
}

func TestCheckpointSavesMemoryAndChangesNoBit(t *testing.T) {
	const activation = 256 * 32 * 4
	x, w := torch.Randn([]int{256, 32}), leaf(32, 32)
	b, c := block(w), checkpointed(block(w))
	// run returns the gradients of two orders, the next random number, and the graph's activations.
	run := func(model layer) (tensors, int64) {
		torch.ManualSeed(1)
		collect()
		before := torch.LiveBytes()
		loss := torch.Tidy(func() *torch.Tensor { return model(x).Sum() })
		held := (torch.LiveBytes() - before) / activation
		torch.Rand(nil)
		first := torch.Grad(tensors{loss}, tensors{w}, torch.CreateGraph())[0]
		return tensors{loss, first, torch.Grad(tensors{first.Square().Sum()}, tensors{w})[0], torch.Rand(nil)}, held
	}
	want, plain := run(chain(b, b, b, b))
	assert.GreaterOrEqual(t, plain, int64(20))
	for name, test := range map[string]struct {
		model layer
		held  int64
	}{
		"each block": {chain(c, c, c, c), 3},
		"nested":     {checkpointed(chain(c, c, c, c)), 0},
	} {
		got, held := run(test.model)
		assert.Equal(t, test.held, held, name)
		for i := range want {
			oracle.Equal(t, want[i], got[i], "%s: result %d", name, i)
		}
	}
}

func TestCheckpointReplaysAutocast(t *testing.T) {
	x, w := torch.Randn([]int{8, 32}), leaf(32, 32)
	current := func() torch.DType {
		return torch.DType(native.NewFunc("autocast.current").Call(torch.CPU)[0].(native.DType))
	}
	for precision, dtype := range map[amp.Precision]torch.DType{amp.BFloat16: torch.BFloat16, amp.Float8: torch.Float8E4M3FN} {
		var seen []torch.DType
		model := chain(func(x *torch.Tensor) *torch.Tensor { seen = append(seen, current()); return x }, block(w))
		grad := func(model layer) *torch.Tensor {
			var loss *torch.Tensor
			torch.ManualSeed(1)
			amp.Autocast(torch.CPU, precision, func() { loss = model(x).Sum() })
			return torch.Grad(tensors{loss}, tensors{w})[0]
		}
		torch.Scope(func() {
			for range 2 { // the second step must not see the first one's weights
				oracle.Equal(t, grad(model), grad(checkpointed(model)))
				w.Detach().MulScalarInPlace(0.5)
			}
			assert.Equal(t, torch.Float32, current())
		})
		assert.Equal(t, slices.Repeat([]torch.DType{dtype}, 6), seen)
	}
}

func TestCheckpointTakesSeveralInputsAndRunsOnlyAsFarAsNeeded(t *testing.T) {
	x, started, finished := leaf(3), 0, 0
	f := func(in tensors) (out struct{ A, B *torch.Tensor }) {
		started++
		assert.Nil(t, in[1])
		out.A = in[0].Sin().Mul(in[2])
		out.B = out.A.Neg()
		finished++
		return out
	}
	torch.Tidy(func() *torch.Tensor { return torch.Checkpoint(f, tensors{x, nil, torch.Full(nil, 2.0)}).B.Sum() }).Backward()
	oracle.Equal(t, x.Cos().MulScalar(-2), x.Grad())
	assert.Equal(t, []int{2, 1}, []int{started, finished})
	torch.NoGrad(func() { assert.False(t, torch.Checkpoint(f, tensors{x, nil, x}).A.RequiresGrad()) })
}

func TestCheckpointAllowsAGradientInside(t *testing.T) {
	x := leaf(3)
	penalty := func(x *torch.Tensor) *torch.Tensor {
		return torch.Grad(tensors{x.Sin().Exp().Sum()}, tensors{x}, torch.CreateGraph())[0].Square().Sum()
	}
	oracle.Equal(t, torch.Grad(tensors{penalty(x)}, tensors{x})[0], torch.Grad(tensors{torch.Checkpoint(penalty, x)}, tensors{x})[0])
}

func TestCheckpointMistakesAreErrors(t *testing.T) {
	w, sin := leaf(2), func(x *torch.Tensor) *torch.Tensor { return x.Sin() }
	times := func(x *torch.Tensor) *torch.Tensor { return x.Mul(w) }
	for _, test := range []struct {
		want          string
		first, second layer
	}{
		{"saved fewer tensors", sin, func(x *torch.Tensor) *torch.Tensor { return x.Neg() }},
		{"saved Float[] in place of Float[2]", sin, chain(func(x *torch.Tensor) *torch.Tensor { return x.Sum() }, sin)},
		{"panicked: again", sin, func(*torch.Tensor) *torch.Tensor { panic("again") }},
		{"modified in place", func(x *torch.Tensor) *torch.Tensor { defer w.Detach().AddScalarInPlace(1).Free(); return x.Mul(w) }, nil},
		{"modified in place", func(x *torch.Tensor) *torch.Tensor { return x.Exp().AddScalarInPlace(1).Sin() }, nil},
		{"modified by an inplace", func(x *torch.Tensor) *torch.Tensor { return times(x.Detach().AddScalarInPlace(1)) }, nil},
	} {
		next := test.first
		y := torch.Checkpoint(func(x *torch.Tensor) *torch.Tensor { return next(x) }, leaf(2)).Sum()
		if test.second != nil {
			next = test.second
		}
		torch.Rand(nil)
		random := torch.DefaultGenerator(torch.CPU).State()
		assert.ErrorContains(t, torch.Try(func() { y.Backward() }), test.want)
		assert.Equal(t, random, torch.DefaultGenerator(torch.CPU).State(), test.want)
	}
}

func TestCheckpointLeaksNothing(t *testing.T) {
	for _, recompute := range []func(layer) layer{checkpointed, selective} {
		for _, backward := range []bool{false, true} {
			assertNoLeak(t, func(captured *[64]byte) {
				b := block(leaf(32, 32))
				y := recompute(func(x *torch.Tensor) *torch.Tensor { captured[0]++; return b(x) })(leaf(8, 32))
				if backward {
					y.Sum().Backward()
				}
			})
		}
	}
}

func selective(l layer) layer {
	return func(x *torch.Tensor) *torch.Tensor { return torch.SelectiveCheckpoint(l, x) }
}

// The function cheats, and doubles its operand when it runs again. That shows in the gradient only if
// the product is computed again.
func TestSelectiveCheckpointComputesNoProductTwice(t *testing.T) {
	for name, product := range map[string]layer{
		"mm":      func(x *torch.Tensor) *torch.Tensor { return x.MatMul(x) },
		"addmm":   func(x *torch.Tensor) *torch.Tensor { return aten.Addmm(x, x, x) },
		"bmm":     func(x *torch.Tensor) *torch.Tensor { return x.Unsqueeze(0).Bmm(x.Unsqueeze(0)) },
		"baddbmm": func(x *torch.Tensor) *torch.Tensor { return aten.Baddbmm(x, x.Unsqueeze(0), x.Unsqueeze(0)) },
	} {
		x, shift := leaf(4, 4), leaf(4)
		gradient := func(recompute func(layer) layer) *torch.Tensor {
			runs := 0
			y := recompute(func(x *torch.Tensor) *torch.Tensor {
				runs++
				return product(x.MulScalar(runs)).Add(shift).Sin()
			})(x)
			return torch.Grad(tensors{y.Sum()}, tensors{shift})[0]
		}
		want := gradient(func(l layer) layer { return l })
		oracle.Equal(t, want, gradient(selective), name)
		assert.False(t, want.Equal(gradient(checkpointed)), name)
	}
}

func TestSelectiveCheckpointChangesNoBit(t *testing.T) {
	x, w := leaf(2, 8, 32), leaf(32, 32)
	var cache *torch.Tensor
	for name, l := range map[string]layer{
		"a block":                     block(w),
		"a product that is written":   func(x *torch.Tensor) *torch.Tensor { return x.MatMul(w).MulScalarInPlace(0.1).Sin() },
		"inside a full recomputation": checkpointed(selective(block(w))),
		"around a full recomputation": chain(block(w), checkpointed(block(w)), block(w)),
		"under autocast": func(x *torch.Tensor) (y *torch.Tensor) {
			amp.Autocast(torch.CPU, amp.BFloat16, func() { y = x.MatMul(w).Tanh().MatMul(w).Sin() })
			return y
		},
		"a cache that only the first run fills": func(x *torch.Tensor) *torch.Tensor {
			if cache == nil {
				torch.NoGrad(func() { cache = x.MatMul(w.T()).Keep() })
			}
			return x.MatMul(w).Sin().Mul(cache).MatMul(w).Sin()
		},
	} {
		run := func(model layer) tensors {
			cache = nil
			torch.ManualSeed(1)
			loss := model(x).Sum()
			first := torch.Grad(tensors{loss}, tensors{x, w}, torch.RetainGraph())
			return slices.Concat(first, torch.Grad(tensors{loss}, tensors{x, w}))
		}
		want := run(l)
		for i, got := range run(selective(l)) {
			oracle.Equal(t, want[i], got, "%s: result %d", name, i)
		}
	}
}
