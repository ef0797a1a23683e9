package gallop_test

import (
	"context"
	"errors"
	"math"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

const notAveraged = "w of the optimizer; call acc.Backward(ctx, loss) in place of loss.Backward()"

func TestPlainBackward(t *testing.T) {
	runPrograms(t, []program{
		{name: "then Step", train: func(r *trial) error {
			model, opt := r.line()
			model.loss(r.mine()).Backward()
			_, err := r.Step(r.ctx, opt)
			require.ErrorContains(r, err, notAveraged)
			r.is(0, model.W)
			r.update(opt, model.loss) // nothing is lost
			r.is(-3, model.W)
			return nil
		}},
		{name: "for a second loss", want: refused(notAveraged), train: func(r *trial) error {
			model, opt := r.line()
			r.backward(model.loss(r.mine()))
			model.loss(r.mine()).Backward()
			r.stepAndUpdate(opt)
			return nil
		}},
		{name: "by Grad and SetGrad", want: refused(notAveraged), train: func(r *trial) error {
			model, opt := r.line()
			model.W.SetGrad(torch.Grad([]*torch.Tensor{model.loss(r.mine())}, []*torch.Tensor{model.W})[0])
			r.stepAndUpdate(opt)
			return nil
		}},
		{name: "to accumulate", train: func(r *trial) error {
			model, opt := r.line()
			model.loss(r.mine()).Backward()
			r.backward(model.loss(r.mine()))
			r.stepAndUpdate(opt)
			r.is(-6, model.W)
			return nil
		}},
		{name: "for an input's gradient, on one rank", train: func(r *trial) error {
			model, opt := r.line()
			x := torch.Ones([]int{1}).SetRequiresGrad(true)
			if r.IsMain() {
				model.meanLoss(x).Backward()
			}
			r.ZeroGrad(opt)
			r.backward(model.loss(r.mine()))
			torch.Grad([]*torch.Tensor{model.meanLoss(x)}, []*torch.Tensor{x, model.W})
			r.stepAndUpdate(opt)
			r.is(-3, model.W)
			return nil
		}},
		{name: "averaged by hand", notSharded: true, train: func(r *trial) error {
			model, opt := r.line()
			for range 20 {
				r.ZeroGrad(opt)
				model.loss(r.mine()).Backward()
				r.check(r.AllReduce(r.ctx, model.W.Grad()))
				r.stepAndUpdate(opt)
			}
			r.is(-60, model.W)
			return nil
		}},
		{name: "on a model that is not prepared", train: func(r *trial) error {
			model, opt := r.line()
			own := newLine(1)
			own.loss(r.mine()).Backward()
			optim.NewSGD(nn.Parameters(own), 1).Step()
			r.update(opt, model.loss)
			r.is(-float64(r.mine()[0]), own.W)
			return r.Checkpoints(r.dir, checkpoint.State{"model": model, "own": checkpoint.PerRank(checkpoint.Model(own))}).Save(r.ctx)
		}},
	})
}

func TestPlainBackwardIsRightOnOneRank(t *testing.T) {
	for _, strategy := range []gallop.Strategy{nil, ddp.NewStrategy(ddp.Config{}), ddp.NewShardedStrategy(ddp.Config{})} {
		run(t, gallop.Config{Strategy: strategy}, func(ctx context.Context, acc *gallop.Accelerator) {
			model, opt := prepareLine(ctx, t, acc, 1)
			model.loss([]float32{4}).Backward()
			require.Equal(t, 4.0, optim.ClipGradNorm(nn.Parameters(model), 2).Item())
			must(acc.Step(ctx, opt))(t)
			opt.Step()
			require.InDelta(t, -4, model.weights()[0], 1e-5)
		})
	}
}

func TestClippingPastTheAccelerator(t *testing.T) {
	clipping := func(clip func(r *trial, model *line, opt optim.Optimizer)) func(*trial) error {
		return func(r *trial) error {
			model, opt := prepareLine(r.ctx, r.T, r.Accelerator, 2)
			r.backward(model.loss([]float32{r.mine()[0], 4}))
			clip(r, model, opt)
			r.stepAndUpdate(opt)
			require.InDeltaSlice(r, []float64{-0.6, -0.8}, model.weights(), 1e-5)
			return nil
		}
	}
	runPrograms(t, []program{
		{
			name: "the model's parameters", whenSharded: new(refused(`the gradient of "w" has moved to the ranks' shards: call acc.ClipGradNorm`)),
			train: clipping(func(_ *trial, model *line, _ optim.Optimizer) { optim.ClipGradNorm(nn.Parameters(model), 1) }),
		},
		{
			name: "the optimizer's", whenSharded: new(refused("only this rank's shard")),
			train: clipping(func(_ *trial, _ *line, opt optim.Optimizer) { optim.ClipGradNorm(optim.Parameters(opt), 1) }),
		},
		{name: "by a norm of all shards", train: clipping(func(r *trial, _ *line, opt optim.Optimizer) {
			square := optim.GradNorm(optim.Parameters(opt), 2).Square()
			if r.sharded {
				r.check(r.Group().AllReduce(r.ctx, square, dist.Sum))
			}
			optim.ClipGradsWithNorm(optim.Parameters(opt), 1, square.Sqrt())
		})},
		{name: "each rank's own, before averaging", train: func(r *trial) error {
			model, opt := r.line()
			r.check(r.NoSync(func() error { return r.Backward(r.ctx, model.loss(r.mine())) }))
			optim.ClipGradNorm(nn.Parameters(model), 3)
			r.backward(nil)
			r.stepAndUpdate(opt)
			r.is(-2.5, model.W)
			return nil
		}},
	})
}

// localSGD averages the weights only now and then, so it never lets its inner strategy average.
type localSGD struct{ gallop.Strategy }

func (s localSGD) Backward(ctx context.Context, loss *torch.Tensor, _ bool) error {
	return s.Strategy.Backward(ctx, loss, false)
}

func TestRanksThatDiffer(t *testing.T) {
	const differ = "the ranks' weights differ: w of model 1 (*gallop_test.line) on ranks 0 and 1"
	const changed = "has changed weights since their last update"
	// drifted has trained on after one rank's weight was changed.
	drifted := func(r *trial, model *line, opt optim.Optimizer) {
		r.update(opt, model.loss)
		r.update(opt, model.loss)
		if r.Rank() == 1 {
			fill(model.W, 7)
		}
	}
	runPrograms(t, []program{
		{name: "at the end", notSharded: true, want: refused(differ), train: func(r *trial) error {
			model, opt := r.line()
			drifted(r, model, opt)
			r.update(opt, model.loss)
			return nil
		}},
		{name: "in Synchronize", train: func(r *trial) error {
			model, opt := r.line()
			drifted(r, model, opt)
			require.ErrorContains(r, r.Synchronize(r.ctx), differ)
			return r.SyncState(r.ctx, model)
		}},
		{name: "at a save", want: refused(differ), train: func(r *trial) error {
			model, opt := r.line()
			ckpt := r.Checkpoints(r.dir, checkpoint.State{"model": model}, checkpoint.Keep(1))
			r.update(opt, model.loss)
			r.check(ckpt.Save(r.ctx))
			drifted(r, model, opt)
			require.ErrorContains(r, ckpt.Save(r.ctx), differ)
			require.Equal(r, []string{filepath.Join(r.dir, "step-00000001")}, must(filepath.Glob(filepath.Join(r.dir, "step-*")))(r.T))
			return nil
		}},
		{name: "beside an infinite mask", want: refused(differ), train: func(r *trial) error {
			model := newLine(3)
			r.prepare(model)
			fill(model.W.Narrow(0, 0, 1).Detach(), math.Inf(-1))
			r.check(r.Synchronize(r.ctx))
			fill(model.W.Narrow(0, 1, 1).Detach(), float64(r.Rank()))
			return r.Checkpoints(r.dir, checkpoint.State{}).Save(r.ctx)
		}},
		{name: "by rounding", notSharded: true, want: warned("differ by rounding"), train: func(r *trial) error {
			model, opt := r.line()
			r.update(opt, model.loss)
			if r.Rank() == 1 {
				fill(model.W, float64(math.Nextafter32(-3, 0)))
			}
			r.update(opt, func([]float32) *torch.Tensor { return model.loss([]float32{0}) })
			return nil
		}},
		{name: "rank 0 loads the best weights to export", want: warned(changed), train: func(r *trial) error {
			model, opt := r.line()
			r.updates(2, opt, model.loss)
			if r.IsMain() {
				r.check(nn.LoadStateDict(model, nn.StateDict(newLine(1))))
			}
			r.check(r.Checkpoints(r.dir, checkpoint.State{"model": model}).Save(r.ctx))
			next, nextOpt := r.line() // as for another fold
			r.updates(2, nextOpt, next.loss)
			return nil
		}},
		{name: "rank 0 converts them", want: warned(changed), train: func(r *trial) error {
			model, opt := r.line()
			r.update(opt, func([]float32) *torch.Tensor { return model.loss([]float32{0.123}) })
			if r.IsMain() {
				nn.To(model, torch.BFloat16)
			}
			return nil
		}},
		{name: "each rank evaluates other weights", want: warned(changed), train: func(r *trial) error {
			model, opt := r.line()
			r.update(opt, model.loss)
			fill(model.W, float64(r.Rank()))
			return nil
		}},
		{name: "an untagged cache", want: warned("frozen weights differ"), train: func(r *trial) error {
			model := &struct{ W, Cache *torch.Tensor }{nn.NewParameter(torch.Zeros([]int{1})), torch.Zeros([]int{1})}
			opt := optim.NewSGD(nn.Parameters(model), 1)
			r.prepare(model, opt)
			r.updates(2, opt, func(g []float32) *torch.Tensor {
				fill(model.Cache, float64(g[0]))
				return model.W.Sum()
			})
			return nil
		}},
		{
			name: "each rank's own buffers", notSharded: true,
			wrap: func(gallop.Strategy) gallop.Strategy {
				return ddp.NewStrategy(ddp.Config{LocalBuffers: true, LocalBatchNorm: true})
			},
			train: func(r *trial) error {
				model := nn.NewBatchNorm(2)
				opt := optim.NewSGD(nn.Parameters(model), 1)
				r.prepare(model, opt)
				r.updates(2, opt, func([]float32) *torch.Tensor { return model.Forward(torch.Randn([]int{4, 2})).Exp().Mean() })
				return r.Checkpoints(r.dir, checkpoint.State{"model": model}).Save(r.ctx)
			},
		},
		{
			name: "local SGD around DDP", notSharded: true, want: warned("the ranks' weights differ"), train: trainApart,
			wrap: func(s gallop.Strategy) gallop.Strategy { return localSGD{s} },
		},
		{
			name: "a strategy of the program's own", notSharded: true, want: warned("the ranks' weights differ"), train: trainApart,
			wrap: func(gallop.Strategy) gallop.Strategy { return &spy{} },
		},
		{
			name: "model parallelism", notSharded: true, train: trainApart,
			wrap: func(gallop.Strategy) gallop.Strategy { return &spy{can: gallop.Capabilities{ModelParallel: true}} },
		},
		{
			name: "a wrapper that only watches", want: refused(differ),
			wrap: func(s gallop.Strategy) gallop.Strategy { return embedding{s} },
			train: func(r *trial) error {
				model, opt := r.line()
				drifted(r, model, opt)
				return nil
			},
		},
	})
}

func trainApart(r *trial) error {
	model, opt := r.line()
	r.updates(3, opt, model.loss)
	r.is(-3*float64(r.mine()[0]), model.W)
	return r.Checkpoints(r.dir, checkpoint.State{"model": model}).Save(r.ctx)
}

// Rank 0 may evaluate for hours, in which the others neither wait nor time out.
func TestRanksThatFinishApartAreStillCompared(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		gone := filepath.Join(dir, "gone")
		err := gallop.Run(t.Context(), gallop.Config{Device: new(torch.CPU)}, func(ctx context.Context, acc *gallop.Accelerator) error {
			model, _ := prepareLine(ctx, t, acc, 1)
			if acc.IsMain() {
				awaitFile(t, gone)
			} else {
				fill(model.W, 1)
			}
			return nil
		})
		if ranks.Rank() == 0 {
			require.ErrorContains(t, err, "the ranks' weights differ")
		} else {
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(gone, nil, 0o600))
		}
	})
}

func awaitFile(t *testing.T, path string) {
	require.Eventually(t, func() bool {
		_, err := os.Stat(path)
		return err == nil
	}, time.Minute, 10*time.Millisecond)
}

func TestRanksWhoseDataDiffers(t *testing.T) {
	shuffled := data.Config{BatchSize: 64, Shuffle: true}
	runPrograms(t, []program{
		{name: "by three rows", want: refused("4096 samples on rank 0 but 4093 on rank 1"), train: func(r *trial) error {
			model, opt := r.line()
			defer func() { require.Zero(r, r.Updates()) }()
			r.epoch(r.loader(4096-3*r.Rank(), shuffled), model, opt)
			return nil
		}},
		{name: "in a later phase", want: refused("256 samples on rank 0 but 255 on rank 1"), train: func(r *trial) error {
			model, opt := r.line()
			r.epoch(r.loader(64*2*9, shuffled), model, opt)
			r.epoch(r.loader(256-r.Rank(), shuffled), model, opt)
			return nil
		}},
		{name: "rank 0 evaluates with a loader of its own", train: func(r *trial) error {
			model, opt := r.line()
			for window, err := range r.loader(64*2*4, shuffled).Windows(r.ctx, 1) {
				r.check(err)
				if r.IsMain() {
					for _, err := range r.loader(9, shuffled).Windows(r.ctx, 1) {
						r.check(err)
					}
				}
				step(r.ctx, r.T, r.Accelerator, opt, window, model.meanLoss)
			}
			return nil
		}},
	})
}

func TestATrainStepThatFailsOnSomeRanks(t *testing.T) {
	// failing makes six updates, of which the third fails where the program says, and is then repaired.
	failing := func(fails func(*trial) bool, repair func(*trial, *line, optim.Optimizer), want float64) func(*trial) error {
		return func(r *trial) error {
			model, opt := r.line()
			number := 0
			for window, err := range r.loader(12, data.Config{BatchSize: 1}).Windows(r.ctx, 1) {
				r.check(err)
				number++
				if number == 3 && fails(r) {
					_, err := gallop.TrainStep(r.ctx, r.Accelerator, opt, window, func(*torch.Tensor) *torch.Tensor { return nil })
					require.ErrorContains(r, err, "returned nil")
					repair(r, model, opt)
					continue
				}
				if _, err := gallop.TrainStep(r.ctx, r.Accelerator, opt, window, model.meanLoss); err != nil {
					require.Equal(r, 2, r.Updates())
					if fails(r) {
						require.ErrorContains(r, err, "update 3 failed on this rank alone")
						require.ErrorContains(r, err, "returned nil")
					}
					return err
				}
			}
			r.is(want, model.W)
			return r.Checkpoints(r.dir, checkpoint.State{"model": model}).Save(r.ctx)
		}
	}
	rank1 := func(r *trial) bool { return r.Rank() == 1 }
	goOn := func(*trial, *line, optim.Optimizer) {}
	again := func(window ...*torch.Tensor) func(*trial, *line, optim.Optimizer) {
		return func(r *trial, model *line, opt optim.Optimizer) {
			step(r.ctx, r.T, r.Accelerator, opt, window, model.meanLoss)
		}
	}
	runPrograms(t, []program{
		{name: "one goes on", want: refused("going on after a failed TrainStep"), train: failing(rank1, goOn, 0)},
		{name: "all go on", train: failing(func(*trial) bool { return true }, goOn, -5)},
		{name: "one tries again", train: failing(rank1, again(torch.Ones([]int{1})), -6)},
		{name: "one passes an empty window", train: failing(rank1, again(), -5.5)},
		{name: "one goes on, with no loader", want: refused("update 1 failed on this rank alone"), train: func(r *trial) error {
			model, opt := r.line()
			for i := range 3 {
				_, err := gallop.TrainStep(r.ctx, r.Accelerator, opt, []int{i}, func(i int) *torch.Tensor {
					if i == 0 && r.Rank() == 1 {
						return nil
					}
					return model.W.Sum()
				})
				if errors.Is(err, dist.ErrRankLost) {
					return err
				}
			}
			if r.Rank() == 1 {
				require.Eventually(r, func() bool { return (*comm.Group)(r.Group()).IsAwaited(r.ctx) }, time.Minute, time.Millisecond)
			}
			return nil
		}},
	})
}
