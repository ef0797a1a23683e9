package amp_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

func newFloat8Linear(t *testing.T, in, out int, options ...nn.Option) *nn.Linear {
	layer := nn.NewLinear(in, out, options...)
	require.NoError(t, amp.ConvertToFloat8(layer))
	return layer
}

func inFloat8(layer nn.Layer, x *torch.Tensor) *torch.Tensor {
	return under(amp.Float8, func() *torch.Tensor { return layer.Forward(x) })
}

// The reference rounds each operand to 8 bits and multiplies in float64, with no padding.
func TestFloat8LinearMatchesRoundedOperands(t *testing.T) {
	for _, c := range []struct {
		shape []int
		out   int
		bias  bool
	}{{[]int{32, 48}, 16, true}, {[]int{32, 48}, 16, false}, {[]int{3, 5, 21}, 10, true}, {[]int{7}, 1, false}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			torch.ManualSeed(2)
			layer := newFloat8Linear(t, c.shape[len(c.shape)-1], c.out, nn.WithBias(c.bias))
			x := torch.Randn(c.shape).SetRequiresGrad(true)
			y := inFloat8(layer, x)
			dy := y.RandnLike()
			y.Backward(torch.OutputGrads(dy))
			py := oracle.Run(t, `
				def rounded(t, dtype):
					t = t.detach().float().reshape(-1, t.shape[-1])
					unit = t.abs().max() / torch.finfo(dtype).max
					return (t / unit).to(dtype).double() * unit
				x8, w8, dy8 = rounded(x, torch.float8_e4m3fn), rounded(w, torch.float8_e4m3fn), rounded(dy, torch.float8_e5m2)
				y = (x8 @ w8.T).bfloat16().view(dy.shape)
				if b is not None:
					y = y + b.bfloat16()`, oracle.Vars{"x": x, "w": layer.Weight, "b": layer.Bias, "dy": dy})
			const bf16Step = 1.0 / 256
			oracle.Close(t, py.Tensor("y"), y, bf16Step)
			oracle.Close(t, py.Tensor("(dy8 @ w8).float().view(x.shape)"), x.Grad(), bf16Step)
			oracle.Close(t, py.Tensor("(dy8.T @ x8).float()"), layer.Weight.Grad(), 1e-5)
			if c.bias {
				oracle.Close(t, py.Tensor("dy.flatten(0, -2).sum(0).float()"), layer.Bias.Grad(), bf16Step)
			}
		})
	}
}

func TestFloat8OperandsSuitCUDA(t *testing.T) {
	layer, x := newFloat8Linear(t, 21, 10), torch.Randn([]int{3, 21}).SetRequiresGrad(true)
	var operands [][2]*torch.Tensor
	stop := native.Observe(func(c native.Observed) error {
		if c.Name == "aten::_scaled_mm" {
			operands = append(operands, [2]*torch.Tensor{(*torch.Tensor)(c.Args.Tensor(0)).Keep(), (*torch.Tensor)(c.Args.Tensor(1)).Keep()})
		}
		return nil
	})
	defer stop()
	inFloat8(layer, x).Sum().Backward()
	require.Len(t, operands, 3)
	for _, pair := range operands {
		assert.True(t, pair[0].IsContiguous(), "by rows")
		assert.True(t, pair[1].T().IsContiguous(), "by columns")
		assert.Equal(t, torch.Float8E4M3FN, pair[1].DType())
		for _, size := range append(pair[0].Shape(), pair[1].Shape()...) {
			assert.Zero(t, size%16)
		}
	}
}

func TestFloat8ActsOnlyUnderItsAutocast(t *testing.T) {
	plain, x := nn.NewLinear(16, 16), torch.Randn([]int{4, 16})
	converted := nn.Clone(plain)
	require.NoError(t, amp.ConvertToFloat8(converted))
	same := func() bool { return plain.Forward(x).Equal(converted.Forward(x)) }
	assert.True(t, same())
	amp.Autocast(torch.CPU, amp.Float8, func() {
		for inner := range amp.Float8 {
			assert.True(t, under(inner, same), inner)
			assert.False(t, same())
		}
	})
}

func TestFloat8GoesInsideOtherWrappersAndIsCloned(t *testing.T) {
	layer, x := nn.NewLinear(16, 16), torch.Randn([]int{4, 16})
	bare := nn.Clone(layer)
	nn.Wrap(layer, "", nn.WrapperFunc(func(x *torch.Tensor, next nn.Func) *torch.Tensor { return next(x).Neg() }))
	for _, l := range []*nn.Linear{bare, layer, layer} {
		require.NoError(t, amp.ConvertToFloat8(l))
	}
	assert.Contains(t, nn.Summary(layer), "wrapped in fp8 in WrapperFunc\n")
	clone := nn.Clone(layer)
	oracle.Equal(t, inFloat8(bare, x).Neg(), inFloat8(layer, x))
	nn.InitConstant(layer.Weight, 0)
	oracle.Equal(t, inFloat8(bare, x).Neg(), inFloat8(clone, x))
}

func TestFloat8Extremes(t *testing.T) {
	layer := newFloat8Linear(t, 16, 16, nn.WithBias(false))
	ones := torch.Ones([]int{16, 16})
	unit := inFloat8(layer, ones)
	for _, size := range []float64{0x1p-80, 0x1p80} {
		oracle.Close(t, unit, inFloat8(layer, ones.MulScalar(size)).DivScalar(size), 0.01, size)
	}
	assert.Zero(t, inFloat8(layer, ones.ZerosLike()).Abs().Max().Item())
	for _, bad := range []float64{math.NaN(), math.Inf(-1)} {
		x := ones.Clone()
		x.Select(0, 3).Select(0, 5).FillScalarInPlace(bad)
		assert.Zero(t, inFloat8(layer, x).Select(0, 3).IsFinite().Any().Item(), "%v must show", bad)
	}
	assert.Equal(t, []int{0, 16}, inFloat8(layer, torch.Ones([]int{0, 16})).Shape())
	inFloat8(layer, ones).ReLUInPlace().Sum().Backward()

	require.ErrorContains(t, torch.Try(func() { inFloat8(layer, torch.Ones([]int{2, 15})) }), "2x15 and 16x16")
	require.ErrorContains(t, torch.Try(func() { inFloat8(layer, ones).Sum().Backward(torch.CreateGraph()) }), "no second derivative")
	require.ErrorContains(t, amp.ConvertToFloat8(nn.NewConv2d(1, 1, 3)), "has no Linear layer")
	require.Error(t, amp.ConvertToFloat8(nil))
}

func TestFloat8LearnsWithoutLeaking(t *testing.T) {
	torch.ManualSeed(3)
	x := torch.Randn([]int{200, 20})
	labels := x.MatMul(torch.Randn([]int{20, 5})).ArgMax(torch.Dim(1))
	model := nn.NewSequential(nn.NewLinear(20, 32), nn.NewReLU(), nn.NewLinear(32, 5))
	require.NoError(t, amp.ConvertToFloat8(model))
	opt := optim.NewAdamW(nn.Parameters(model), 0.02)
	step := func() float64 {
		return torch.Tidy(func() float64 {
			optim.ZeroGrad(opt)
			loss := under(amp.Float8, func() *torch.Tensor { return nn.CrossEntropy(model.Forward(x), labels) })
			loss.Backward()
			opt.Step()
			return loss.Item()
		})
	}
	assert.Greater(t, step(), 1.5)
	live := torch.LiveTensors()
	for range 60 {
		step()
	}
	assert.Less(t, step(), 0.05)
	assert.LessOrEqual(t, torch.LiveTensors(), live)
}
