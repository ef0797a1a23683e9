package gallop_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// run is gallop.Run on the CPU, for a body that fails the test by itself.
func run(t *testing.T, config gallop.Config, body func(ctx context.Context, acc *gallop.Accelerator)) {
	t.Helper()
	config.Device = new(torch.CPU)
	require.NoError(t, gallop.Run(t.Context(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
		body(ctx, acc)
		return nil
	}))
}

// onRanks runs body under each strategy, on n ranks.
func onRanks(t *testing.T, n int, config gallop.Config, body func(t *testing.T, ctx context.Context, acc *gallop.Accelerator)) {
	t.Helper()
	ranks.Run(t, n, func(t *testing.T) {
		for _, config.Strategy = range []gallop.Strategy{nil, ddp.NewShardedStrategy(ddp.Config{})} {
			t.Logf("strategy %T", config.Strategy)
			run(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
				body(t, ctx, acc)
				require.NoError(t, acc.Barrier(ctx))
			})
		}
	})
}

// line is a model whose loss has the gradient that a batch names.
type line struct{ W *torch.Tensor }

func newLine(size int) *line { return &line{nn.NewParameter(torch.Zeros([]int{size}))} }

func (m *line) loss(gradient []float32) *torch.Tensor {
	return m.W.Mul(torch.FromSlice(gradient)).Sum()
}

func (m *line) weights() []float64 { return torch.ToSlice[float64](m.W) }

// prepareLine returns a model and an optimizer that subtracts its gradient as it is.
func prepareLine(ctx context.Context, t *testing.T, acc *gallop.Accelerator, size int) (*line, optim.Optimizer) {
	t.Helper()
	model := newLine(size)
	opt := optim.NewSGD(nn.Parameters(model), 1)
	require.NoError(t, acc.Prepare(ctx, opt, model))
	return model, opt
}

func step[B any](ctx context.Context, t *testing.T, acc *gallop.Accelerator, opt optim.Optimizer, window []B,
	loss func(B) *torch.Tensor, options ...gallop.StepOption,
) gallop.StepResult {
	t.Helper()
	result, err := gallop.TrainStep(ctx, acc, opt, window, loss, options...)
	require.NoError(t, err)
	return result
}

// must takes a call's two results, and gives a function that checks the error.
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}
