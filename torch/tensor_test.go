package torch_test

import (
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
