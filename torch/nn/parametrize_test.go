package nn_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/rng"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// scaled has a parameter of its own.
type scaled struct{ Factor *torch.Tensor }

func (s *scaled) Compute(originals []*torch.Tensor) *torch.Tensor { return originals[0].Mul(s.Factor) }

type symmetric struct{}

func (symmetric) Compute(originals []*torch.Tensor) *torch.Tensor {
	return originals[0].Add(originals[0].T())
}

func newParametrized() *nn.Sequential {
	conv, up, critic, whole, own := nn.NewConv1d(3, 4, 2), nn.NewConvTranspose1d(4, 2, 3), nn.NewLinear(6, 5), nn.NewLinear(5, 5), nn.NewLinear(5, 5)
	nn.WeightNorm(&conv.Weight, 0)
	nn.SpectralNorm(&up.Weight, 1)
	nn.SpectralNorm(&critic.Weight, 0)
	nn.WeightNorm(&whole.Weight, -1)
	nn.Parametrize(&own.Weight, symmetric{})
	nn.Parametrize(&own.Weight, &scaled{nn.NewParameter(torch.Full([]int{5}, 0.5))})
	return nn.NewSequential(conv, up, critic, whole, own)
}

func trainParametrized(model *nn.Sequential, x *torch.Tensor) {
	opt := optim.NewSGD(nn.Parameters(model), 0.05)
	for range 3 {
		optim.ZeroGrad(opt)
		model.Forward(x).Square().Mean().Backward()
		opt.Step()
	}
}

func TestParametrizationsMatchPyTorch(t *testing.T) {
	x := torch.Randn([]int{2, 3, 5})
	want := oracle.Run(t, `
		from torch.nn.utils import parametrize, parametrizations
		class Symmetric(nn.Module):
			def forward(self, w): return w + w.T
		class Scaled(nn.Module):
			def __init__(self):
				super().__init__()
				self.factor = nn.Parameter(torch.full((5,), 0.5))
			def forward(self, w): return w * self.factor
		torch.manual_seed(1)
		m = nn.Sequential(nn.Conv1d(3, 4, 2), nn.ConvTranspose1d(4, 2, 3), nn.Linear(6, 5), nn.Linear(5, 5), nn.Linear(5, 5))
		parametrizations.weight_norm(m[0])
		parametrizations.spectral_norm(m[1])
		parametrizations.spectral_norm(m[2])
		parametrizations.weight_norm(m[3], dim=None)
		parametrize.register_parametrization(m[4], "weight", Symmetric())
		parametrize.register_parametrization(m[4], "weight", Scaled())
		first = {k: v.clone() for k, v in m.state_dict().items()}
		opt = torch.optim.SGD(m.parameters(), 0.05)
		for _ in range(3):
			opt.zero_grad()
			m(x).square().mean().backward()
			opt.step()
		m.eval()`, oracle.Vars{"x": x})
	var order []string
	want.Decode("[name for name, _ in m.named_parameters()]", &order)

	torch.WithKernels(torch.KernelsPyTorch, func() {
		for _, recompute := range []bool{false, true} {
			rng.Seed(1)
			model := newParametrized()
			oracle.EqualDicts(t, want.Dict("first"), nn.StateDict(model))
			for i, p := range nn.Parameters(model) {
				assert.Equal(t, order[i], p.Name)
			}
			if recompute {
				nn.Recompute(model, "*")
			}
			trainParametrized(model, x)
			nn.Eval(model)
			oracle.Equal(t, want.Tensor("m(x)"), model.Forward(x))
			oracle.EqualDicts(t, want.Dict("m.state_dict()"), nn.StateDict(model))
		}
	})
}

func TestAParametrizedModelIsAModelLikeAnyOther(t *testing.T) {
	model, x := newParametrized(), torch.Randn([]int{2, 3, 5})
	nn.Eval(model)
	before := model.Forward(x)

	copied := nn.Clone(model)
	trainParametrized(model, x)
	oracle.Equal(t, before, copied.Forward(x), "a clone has its own originals")
	require.NoError(t, nn.LoadStateDict(copied, nn.StateDict(model)))
	oracle.Equal(t, model.Forward(x), copied.Forward(x))

	amp.Autocast(torch.CPU, amp.BFloat16, func() { oracle.Close(t, copied.Forward(x), model.Forward(x), 0) })
	nn.To(copied, torch.Float64)
	oracle.Close(t, model.Forward(x).To(torch.Float64), copied.Forward(x.To(torch.Float64)), 1e-5)

	layer := nn.NewLinear(3, 4)
	nn.WeightNorm(&layer.Weight, 0)
	nn.To(layer, torch.Float64)
	assert.Equal(t, torch.Float64, layer.Weight.DType())
	value := layer.Weight.Clone()
	nn.Unparametrize(&layer.Weight)
	oracle.EqualDicts(t, map[string]*torch.Tensor{"weight": value, "bias": layer.Bias}, nn.StateDict(layer))
	assert.True(t, layer.Weight.RequiresGrad())
}

func TestAGradientReachesTheOriginalsThroughAnyUse(t *testing.T) {
	double := torch.Function{
		Forward:  func(_ *torch.FunctionContext, in []*torch.Tensor) []*torch.Tensor { return list(in[0].MulScalar(2)) },
		Backward: func(_ *torch.FunctionContext, g []*torch.Tensor) []*torch.Tensor { return list(g[0].MulScalar(2)) },
	}
	for name, use := range map[string]func(w *torch.Tensor) *torch.Tensor{
		"a view":     func(w *torch.Tensor) *torch.Tensor { return w.T().MulScalar(2) },
		"a list":     func(w *torch.Tensor) *torch.Tensor { return torch.Cat(list(w, w), 0) },
		"a Function": func(w *torch.Tensor) *torch.Tensor { return double.Apply(w)[0] },
		"recomputation": func(w *torch.Tensor) *torch.Tensor {
			return torch.Checkpoint(func(w *torch.Tensor) *torch.Tensor { return w.Mul(w.OnesLike().MulScalar(2)) }, w)
		},
	} {
		layer := nn.NewLinear(3, 3, nn.WithBias(false))
		nn.Parametrize(&layer.Weight, symmetric{})
		use(layer.Weight).Sum().Backward()
		oracle.Equal(t, torch.Full([]int{3, 3}, 4.0), nn.Parameters(layer)[0].Tensor.Grad(), name)
	}
}

func TestParametrizeRefuses(t *testing.T) {
	normed := nn.NewLinear(3, 3)
	nn.WeightNorm(&normed.Weight, 0)
	for want, slip := range map[string]func(){
		"cannot be written to":             func() { nn.InitNormal(normed.Weight, 0, 1) },
		"needs a field that has a tensor":  func() { nn.WeightNorm(&nn.NewLinear(3, 3, nn.WithBias(false)).Bias, 0) },
		"is float32[1 3], but":             func() { nn.Parametrize(&nn.NewLinear(3, 1).Weight, symmetric{}) },
		"at least two dimensions":          func() { nn.SpectralNorm(&normed.Bias, 0) },
		"is not parametrised":              func() { nn.Unparametrize(&normed.Bias) },
		"only a struct's own field can be": func() { nn.Parameters(&struct{ List []*torch.Tensor }{list(normed.Weight)}) },
	} {
		assert.ErrorContains(t, torch.Try(slip), want)
	}
}
