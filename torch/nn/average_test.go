package nn_test

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

func TestAMovingAverageHasPyTorchsBits(t *testing.T) {
	py := oracle.Run(t, `
		from torch.optim import swa_utils
		torch.manual_seed(0)
		model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
		average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
		average.update_parameters(model)
		for _ in range(5):
			model(torch.randn(6, 3))
			for p in model.parameters():
				p.data += torch.randn_like(p)
			average.update_parameters(model)
		x = torch.randn(2, 3)
		y = average.eval()(x)`, nil)
	torch.ManualSeed(0)
	model := nn.NewSequential(nn.NewLinear(3, 4), nn.NewBatchNorm(4))
	average := nn.NewMovingAverage(model)
	torch.WithKernels(torch.KernelsPyTorch, func() {
		for range 5 {
			model.Forward(torch.Randn([]int{6, 3}))
			for _, p := range nn.Parameters(model) {
				p.Tensor.Detach().AddInPlace(p.Tensor.RandnLike())
			}
			average.Update(0.9)
		}
		oracle.EqualDicts(t, py.Dict("average.module.state_dict()"), nn.StateDict(average))
		nn.Eval(model)
		assert.PanicsWithValue(t, "stop", func() {
			average.Use(func() {
				oracle.Equal(t, py.Tensor("y"), model.Forward(py.Tensor("x")))
				assert.ErrorContains(t, torch.Try(func() { average.Update(0.9) }), "inside Use")
				panic("stop")
			})
		})
		oracle.EqualDicts(t, py.Dict("model.state_dict()"), nn.StateDict(model))
	})
}

func TestAMovingAverageOfSixteenBitsStillMoves(t *testing.T) {
	model := nn.NewSequential(nn.NewLinear(1, 1, nn.WithDType(torch.BFloat16)))
	weight := nn.Parameters(model)[0].Tensor
	nn.InitConstant(weight, 1)
	nn.Parameters(model)[1].Tensor.SetRequiresGrad(false)
	average := nn.NewMovingAverage(model, nn.WithFrozen(false))
	assert.Equal(t, []string{"0.weight"}, slices.Collect(maps.Keys(nn.StateDict(average))))
	nn.InitConstant(weight, 2)
	for range 693 { // half of the way
		average.Update(0.999)
	}
	average.Use(func() { assert.Equal(t, 1.5, weight.Item()) })
	assert.Equal(t, 2.0, weight.Item())
	assert.ErrorContains(t, torch.Try(func() { average.Update(999) }), "from 0 to 1")
}
