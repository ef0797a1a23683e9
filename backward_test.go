package gallop_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// threePasses goes through one graph three times an update, and compares the weights with those of
// one PyTorch process that has all ranks' samples.
func threePasses(ctx context.Context, t *testing.T, acc *gallop.Accelerator) {
	model := nn.NewSequential(nn.NewLinear(4, 5, nn.WithBias(false)), nn.NewBatchNorm(5), nn.NewGELU(), nn.NewLinear(5, 3))
	first := nn.StateDict(nn.Clone(model))
	x, grad := torch.Randn([]int{acc.WorldSize(), 6, 4}), torch.Randn([]int{acc.WorldSize(), 6, 3})
	opt := optim.NewSGD(nn.Parameters(model), 0.01)
	require.NoError(t, acc.Prepare(ctx, model, opt))
	for range 2 {
		acc.ZeroGrad(opt)
		y, mine := model.Forward(x.Select(0, acc.Rank())), grad.Select(0, acc.Rank())
		require.NoError(t, acc.BackwardWith(ctx, y.Square().Mean(), gallop.BackwardConfig{RetainGraph: true}))
		require.NoError(t, acc.NoSync(func() error {
			return acc.BackwardWith(ctx, y, gallop.BackwardConfig{OutputGrad: mine, RetainGraph: true})
		}))
		require.NoError(t, acc.BackwardWith(ctx, y, gallop.BackwardConfig{OutputGrad: mine}))
		require.ErrorContains(t, torch.Try(func() { torch.Grad([]*torch.Tensor{y.Sum()}, []*torch.Tensor{nn.Parameters(model)[0].Tensor}) }), "a second time")
		require.True(t, must(acc.Step(ctx, opt))(t).Applied())
		require.NoError(t, acc.Update())
	}
	if acc.IsMain() {
		oracle.CloseDicts(t, oracle.Run(t, `
			m = nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.GELU(), nn.Linear(5, 3))
			m.load_state_dict(first)
			opt = torch.optim.SGD(m.parameters(), 0.01)
			for step in range(2):
				opt.zero_grad()
				y, mean_grad = m(x.flatten(0, 1)), grad.flatten(0, 1) / len(grad)
				y.square().mean().backward(retain_graph=True)
				y.backward(mean_grad, retain_graph=True)
				y.backward(mean_grad)
				opt.step()`, oracle.Vars{"first": first, "x": x, "grad": grad}).Dict("m.state_dict()"), nn.StateDict(model), 1e-5)
	}
}

func TestRetainedGraphsAndOutputGradients(t *testing.T) {
	for _, config := range []gallop.Config{{}, scaled, {Strategy: &spy{}}} {
		run(t, config, func(ctx context.Context, acc *gallop.Accelerator) { threePasses(ctx, t, acc) })
	}
}

func TestRetainedGraphsAndOutputGradientsOnTwoRanks(t *testing.T) {
	train := func(r *trial) error {
		threePasses(r.ctx, r.T, r.Accelerator)
		return nil
	}
	runPrograms(t, []program{
		{name: "fp32", train: train},
		{name: "scaled", config: scaled, train: train},
		{name: "a rank with no data", train: func(r *trial) error {
			model, opt := r.line()
			output := []*torch.Tensor{model.W.MulScalar(2), nil}[r.Rank()]
			r.check(r.BackwardWith(r.ctx, output, gallop.BackwardConfig{OutputGrad: torch.Full([]int{1}, 3.0)}))
			r.stepAndUpdate(opt)
			r.is(-3, model.W)
			return nil
		}},
	})
}

func TestBackwardWithNamesWhatIsWrong(t *testing.T) {
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		model, _ := prepareLine(ctx, t, acc, 2)
		for want, grad := range map[string]*torch.Tensor{"its gradient has shape [1]": torch.Ones([]int{1}), "scalar outputs": nil} {
			require.ErrorContains(t, acc.BackwardWith(ctx, model.W.Exp(), gallop.BackwardConfig{OutputGrad: grad}), want)
		}
	})
}
