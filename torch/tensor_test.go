package torch_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

func TestEveryDTypeMatchesPyTorch(t *testing.T) {
	py := oracle.Run(t, `x = torch.tensor([[0., 1, 2], [4, 8, 16]])`, nil)
	x := torch.FromSlice([]float32{0, 1, 2, 4, 8, 16}, 2, 3)
	for _, dtype := range []torch.DType{
		torch.Bool, torch.Uint8, torch.Uint16, torch.Uint32, torch.Uint64, torch.Int8, torch.Int16, torch.Int32, torch.Int64,
		torch.Float8E4M3FN, torch.Float8E4M3FNUZ, torch.Float8E5M2, torch.Float8E5M2FNUZ, torch.Float8E8M0FNU,
		torch.Float16, torch.BFloat16, torch.Float32, torch.Float64, torch.Complex32, torch.Complex64, torch.Complex128,
	} {
		oracle.Equal(t, py.Tensor("x.to(torch."+dtype.String()+")"), x.To(dtype))
		var facts struct {
			Size           int
			Float, Complex bool
		}
		py.Run(`facts = dict(size=d.itemsize, float=d.is_floating_point, complex=d.is_complex)`, oracle.Vars{"d": dtype})
		py.Decode("facts", &facts)
		assert.Equal(t, []any{facts.Size, facts.Float, facts.Complex}, []any{dtype.Size(), dtype.IsFloatingPoint(), dtype.IsComplex()}, dtype)
	}
}

func TestGradientsMatchPyTorch(t *testing.T) {
	torch.ManualSeed(7)
	w, x := torch.Randn([]int{4, 3}).SetRequiresGrad(true), torch.Rand([]int{5, 4})
	loss := x.MatMul(w).Tanh().Sum(torch.Dim(1), torch.KeepDim()).PowScalar(2).Mean()
	loss.Backward()
	py := oracle.Run(t, `
		torch.manual_seed(7)
		w, x = torch.randn(4, 3, requires_grad=True), torch.rand(5, 4)
		loss = (x @ w).tanh().sum(1, keepdim=True).pow(2).mean()
		loss.backward()`, nil)
	oracle.Equal(t, py.Tensor("loss"), loss)
	oracle.Equal(t, py.Tensor("w.grad"), w.Grad())
}

func roundTrip[T torch.Element](t *testing.T, dtype torch.DType, values ...T) {
	t.Helper()
	x := torch.FromSlice(values)
	assert.Equal(t, dtype, x.DType())
	assert.Equal(t, values, torch.ToSlice[T](x))
	assert.Equal(t, values[:1], torch.ToSlice[T](torch.FromScalar(values[0])))
	assert.Empty(t, torch.ToSlice[T](torch.FromSlice[T](nil, 0, 3)))
}

func TestSlicesGoBothWays(t *testing.T) {
	type label int16
	roundTrip(t, torch.Bool, true, false)
	roundTrip(t, torch.Int64, math.MinInt, math.MaxInt)
	roundTrip[int8](t, torch.Int8, -128, 127)
	roundTrip[label](t, torch.Int16, -300, 300)
	roundTrip[int32](t, torch.Int32, math.MinInt32, 1)
	roundTrip[byte](t, torch.Uint8, 255, 0)
	roundTrip[uint16](t, torch.Uint16, math.MaxUint16, 0)
	roundTrip[uint32](t, torch.Uint32, math.MaxUint32, 0)
	roundTrip[uint64](t, torch.Uint64, math.MaxUint64, 0)
	roundTrip[float32](t, torch.Float32, 0.1, -1)
	roundTrip(t, torch.Float64, 0.1, math.Inf(1))
	roundTrip[complex64](t, torch.Complex64, 1+2i, 0)
	roundTrip(t, torch.Complex128, 0.1+2i, 0)

	data := []float64{1.5, 2, 3, 4, 5, 6}
	x := torch.FromSlice(data, 2, 3).SetRequiresGrad(true)
	data[0] = 0
	assert.Equal(t, []int{1, 4, 2, 5, 3, 6}, torch.ToSlice[int](x.T()))
}

func TestGeneratorStateIsPyTorchs(t *testing.T) {
	py := oracle.Run(t, `
		g = torch.Generator().manual_seed(3)
		torch.randn(5, generator=g)
		state = g.get_state()`, nil)
	g, state := torch.NewGenerator(torch.CPU, 0), torch.ToSlice[byte](py.Tensor("state"))
	g.Seed(3)
	torch.Randn([]int{5}, g)
	assert.Equal(t, state, g.State())
	torch.Randn([]int{5}, g)
	assert.NoError(t, g.SetState(state))
	assert.Error(t, g.SetState(state[1:]))
	assert.Error(t, g.SetState(make([]byte, len(state))))
	oracle.Equal(t, py.Tensor("torch.randn(5, generator=g)"), torch.Randn([]int{5}, g))
}
