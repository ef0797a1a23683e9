package gallop_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

var nan = float32(math.NaN())

// withBadBatches makes updates, of which those that bad names have a NaN on the main rank, in the
// last rank's shard. It returns the first error.
func withBadBatches(ctx context.Context, acc *gallop.Accelerator, model *line, opt optim.Optimizer, count int, bad func(int) bool) error {
	batches := torch.FromSlice([]float32{1, 2, 1, nan}).Reshape(2, 2).To(acc.Device(), torch.Arg("non_blocking", true))
	for number := 1; number <= count; number++ {
		batch := batches.Select(0, 0)
		if bad(number) && acc.IsMain() {
			batch = batches.Select(0, 1)
		}
		result, err := gallop.TrainStep(ctx, acc, opt, []*torch.Tensor{batch}, model.meanLoss, gallop.ClipNorm(1))
		if err != nil {
			return err
		}
		if acc.Device() == torch.CPU && result.Applied() == bad(number) {
			return fmt.Errorf("update %d: Applied is %t", number, result.Applied())
		}
	}
	return nil
}

func TestUpdatesThatAreNotFinite(t *testing.T) {
	var programs []program
	for _, config := range []gallop.Config{{}, {Precision: amp.BFloat16}, scaled} {
		series := "the gradient norm was not finite 10 times in a row, up to update 34"
		if config.Precision == amp.Float16 {
			series = amp.ErrScaleCollapsed.Error()
		}
		programs = append(programs, program{
			name: fmt.Sprint("one in ", config.Precision), config: config, want: warned(`is not finite" rank=0 update=25`),
			train: func(r *trial) error {
				var weights [][]float64
				for _, bad := range []int{25, 0} { // a run with a bad batch, and one that lacks it
					model := newLine(2)
					opt := optim.NewAdamW(nn.Parameters(model), 0.1)
					r.prepare(model, optim.NewScheduler(opt, optim.Cosine{Steps: 100}))
					r.check(withBadBatches(r.ctx, r.Accelerator, model, opt, 29+min(bad, 1), func(n int) bool { return n == bad }))
					weights = append(weights, model.weights())
				}
				require.Equal(r, weights[1], weights[0])
				return nil
			},
		}, program{
			name: fmt.Sprint("a series in ", config.Precision), config: config, want: refused(series),
			train: func(r *trial) error {
				model, opt := prepareLine(r.ctx, r.T, r.Accelerator, 2)
				err := withBadBatches(r.ctx, r.Accelerator, model, opt, 100, func(n int) bool { return n >= 25 || n%10 != 0 && !r.Scaler().Enabled() && n < 20 })
				require.False(r, math.IsNaN(model.W.Sum().Item()))
				if !r.Scaler().Enabled() {
					r.check(r.Checkpoints(r.dir, checkpoint.State{"model": model}).Save(r.ctx))
				}
				require.ErrorContains(r, err, series) // of its own, and not from the other rank
				r.check(r.Barrier(r.ctx))
				return err
			},
		})
	}
	ownLoop := func(mend bool, want float64) func(*trial) error {
		return func(r *trial) error {
			model, opt := r.line()
			r.backward(model.loss([]float32{[]float32{1, nan}[r.Rank()]}))
			must(r.ClipGradNorm(r.ctx, opt, math.Inf(1)))(r.T)
			for _, p := range optim.Parameters(opt) {
				if mend {
					fill(p.Tensor.Grad(), 5)
				}
			}
			require.Equal(r, mend, must(r.Step(r.ctx, opt))(r.T).Applied())
			r.is(want, model.W)
			return r.Update()
		}
	}
	runPrograms(t, append(programs,
		program{name: "in a loop of one's own", want: warned("an update was skipped"), train: ownLoop(false, 0)},
		program{name: "that mends the gradients", train: ownLoop(true, -5)},
	))
}

func TestSimulatedSkippingDoesNotWaitForTheGPU(t *testing.T) {
	gpu.NeedSimulated(t, 2)
	t.Parallel()
	type params = []torch.NamedTensor
	ranks.Run(t, 2, func(t *testing.T) {
		for _, build := range []func(params) optim.Optimizer{
			func(p params) optim.Optimizer { return optim.NewAdamW(p, 0.1) },
			func(p params) optim.Optimizer { return optim.NewRMSprop(p, 0.1, optim.Momentum(0.9)) }, // not fused
		} {
			for _, strategy := range []gallop.Strategy{nil, ddp.NewShardedStrategy(ddp.Config{})} {
				var log bytes.Buffer
				config := gallop.Config{Strategy: strategy, Logger: slog.New(slog.NewTextHandler(&log, nil))}
				runOnGPU(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
					var weights []*torch.Tensor
					for _, bad := range []int{3, 0} {
						model := newLine(2)
						opt := build(nn.Parameters(model))
						require.NoError(t, acc.Prepare(ctx, model, opt))
						require.NoError(t, withBadBatches(ctx, acc, model, opt, 1, func(int) bool { return false }))
						gpu.RequireNoHostWait(t, func() {
							require.NoError(t, withBadBatches(ctx, acc, model, opt, 5+min(bad, 1), func(n int) bool { return n == bad }))
						})
						weights = append(weights, model.W.Detach().To(torch.CPU))
					}
					oracle.Equal(t, weights[1], weights[0])
				})
				if ranks.Rank() == 0 {
					require.Contains(t, log.String(), `is not finite" rank=0 update=4`)
				}
			}
		}
	})
}

func TestGPURanksAgreeOnASeriesOfSkips(t *testing.T) {
	gpu.Need(t, 1)
	t.Parallel()
	for _, size := range []int{1, 2} {
		ranks.Run(t, size, func(t *testing.T) {
			for _, strategy := range []gallop.Strategy{nil, ddp.NewShardedStrategy(ddp.Config{})} {
				runOnGPU(t, gallop.Config{Strategy: strategy, Logger: slog.New(slog.DiscardHandler)}, func(ctx context.Context, acc *gallop.Accelerator) {
					model, opt := prepareLine(ctx, t, acc, 2)
					err := withBadBatches(ctx, acc, model, opt, 100_000, func(n int) bool { return n >= 3 })
					require.ErrorContains(t, err, "10 times in a row, up to update 12")
					require.Equal(t, float64(acc.Updates()), must(acc.Mean(ctx, float64(acc.Updates()), 1))(t))
					require.False(t, math.IsNaN(model.W.Sum().Item()))
				})
			}
		})
	}
}
