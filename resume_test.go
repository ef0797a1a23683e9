package gallop_test

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

type twoStages struct{ Backbone, Head *nn.Linear }

// fineTune trains up to an update, and makes a change after the second. It returns the weights.
func fineTune(t *testing.T, config gallop.Config, dir, change string, updates int) (weights map[string]*torch.Tensor) {
	run(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
		model := &twoStages{nn.NewLinear(3, 4), nn.NewLinear(4, 1)}
		params := nn.Parameters(model)
		if change != "freeze" {
			nn.Freeze(model.Backbone)
		}
		if change == "add" {
			params = optim.Prefixed("top", nn.Parameters(model.Head))
		}
		opt := optim.NewAdamW(params, 0.1)
		schedule := optim.NewScheduler(opt, optim.Cosine{Steps: 10})
		require.NoError(t, acc.Prepare(ctx, model, schedule))
		ckpt := acc.Checkpoints(dir, checkpoint.State{"a_schedule": schedule, "opt": opt, "weights": model})
		must(ckpt.Resume(ctx))(t)
		for acc.Updates() < updates {
			switch {
			case acc.Updates() != 2:
			case change == "freeze":
				nn.Freeze(model.Backbone)
			case change == "add":
				opt.AddGroup(nn.Parameters(model.Backbone), 0.03, optim.WeightDecay(0.2))
				fallthrough
			default:
				nn.Unfreeze(model.Backbone)
			}
			step(ctx, t, acc, opt, []*torch.Tensor{torch.Randn([]int{5, 3})}, func(x *torch.Tensor) *torch.Tensor {
				return model.Head.Forward(model.Backbone.Forward(x)).Square().Mean()
			})
		}
		require.NoError(t, ckpt.Save(ctx))
		weights = nn.StateDict(model)
	})
	return weights
}

func TestWhatARunChangedAfterItBeganOutlastsEveryResume(t *testing.T) {
	root := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		for _, sharded := range []bool{false, true} {
			for _, change := range []string{"unfreeze", "freeze", "add"} {
				if sharded && change == "add" { // which that strategy refuses
					continue
				}
				var log strings.Builder
				train := func(name string, updates int) map[string]*torch.Tensor {
					config := loggingTo(&log)
					if sharded {
						config.Strategy = ddp.NewShardedStrategy(ddp.Config{})
					}
					return fineTune(t, config, filepath.Join(root, fmt.Sprint(sharded, change, name)), change, updates)
				}
				t.Log(change, "sharded:", sharded)
				want := train("unbroken", 7)
				atFour := train("broken", 4)
				train("broken", 5)
				oracle.EqualDicts(t, want, train("broken", 7))
				require.Equal(t, change == "freeze", atFour["backbone.weight"].Equal(want["backbone.weight"]))
				require.NotContains(t, log.String(), "WARN")
			}
		}
	})
}

// A part of more than 16 MiB is read straight into the program's tensors.
func TestALargeModelResumesExactlyAndQuietly(t *testing.T) {
	root := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		for _, sharded := range []bool{false, true} {
			var log strings.Builder
			train := func(name string, updates int) (weights map[string]*torch.Tensor) {
				config := loggingTo(&log)
				if sharded {
					config.Strategy = ddp.NewShardedStrategy(ddp.Config{})
				}
				run(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
					model := nn.NewLinear(2100, 2100)
					opt := optim.NewAdamW(nn.Parameters(model), 0.1)
					require.NoError(t, acc.Prepare(ctx, model, opt))
					ckpt := acc.Checkpoints(filepath.Join(root, fmt.Sprint(sharded, name)), checkpoint.State{"model": model, "opt": opt})
					must(ckpt.Resume(ctx))(t)
					for acc.Updates() < updates {
						step(ctx, t, acc, opt, []*torch.Tensor{torch.Randn([]int{2, 2100})}, func(x *torch.Tensor) *torch.Tensor {
							return model.Forward(x).Square().Mean()
						})
					}
					require.NoError(t, ckpt.Save(ctx))
					weights = nn.StateDict(model)
				})
				return weights
			}
			train("broken", 2)
			oracle.EqualDicts(t, train("unbroken", 4), train("broken", 4))
			assert.NotContains(t, log.String(), "WARN")
		}
	})
}

func TestAProgramThatNowStartsOtherwiseKeepsItsChoiceOfWhatTrains(t *testing.T) {
	dir := t.TempDir()
	for _, frozen := range []bool{true, false, true} {
		run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
			model := &struct{ A, B *line }{newLine(1), newLine(1)}
			opt := optim.NewSGD(nn.Parameters(model), 1)
			require.NoError(t, acc.Prepare(ctx, model, opt))
			model.A.W.SetRequiresGrad(!frozen)
			ckpt := acc.Checkpoints(dir, checkpoint.State{"model": model, "opt": opt})
			must(ckpt.Resume(ctx))(t)
			require.Equal(t, !frozen, model.A.W.RequiresGrad())
			step(ctx, t, acc, opt, [][]float32{{1}}, model.B.loss)
			require.NoError(t, ckpt.Save(ctx))
		})
	}
}

func TestResumeWithOtherHyperparameters(t *testing.T) {
	for _, schedule := range []optim.Schedule{nil, optim.Cosine{Steps: 8, MinLR: 0.01}, optim.WarmUp(2, optim.OneCycle{Steps: 8})} {
		// train goes on to an update, and returns the settings that the optimizer has then.
		train := func(dir string, updates int, lr, decay float64, options ...checkpoint.Option) (group optim.Group, warnings string) {
			var log strings.Builder
			run(t, loggingTo(&log), func(ctx context.Context, acc *gallop.Accelerator) {
				model := newLine(1)
				opt := optim.NewAdamW(nn.Parameters(model), lr, optim.WeightDecay(decay))
				state := checkpoint.State{"model": model, "opt": opt}
				require.NoError(t, acc.Prepare(ctx, model, opt))
				if schedule != nil {
					state["schedule"] = optim.NewScheduler(opt, schedule)
					require.NoError(t, acc.Prepare(ctx, state["schedule"]))
				}
				ckpt := acc.Checkpoints(dir, state, options...)
				must(ckpt.Resume(ctx))(t)
				for acc.Updates() < updates {
					step(ctx, t, acc, opt, [][]float32{{1}}, model.loss)
					opt.Groups()[0].Eps *= 2 // as a program that keeps a schedule by hand
				}
				require.NoError(t, ckpt.Save(ctx))
				group = *opt.Groups()[0]
				group.Params = nil
			})
			for line := range strings.Lines(log.String()) {
				if strings.Contains(line, "WARN") {
					warnings += line
				}
			}
			return group, warnings
		}
		dir := t.TempDir()
		train(dir, 2, 0.1, 0.5)
		_, warnings := train(dir, 3, 0.1, 0.5)
		require.Empty(t, warnings)

		want, _ := train(t.TempDir(), 4, 0.1, 0.5)
		got, warnings := train(dir, 4, 0.2, 0)
		require.Equal(t, want, got)
		require.Contains(t, warnings, "checkpoint.OverrideHyperparameters")
		require.Contains(t, warnings, "lr of group 0 is 0.1 in the checkpoint and 0.2 in the program")
		require.Contains(t, warnings, "weight_decay of group 0 is 0.5 in the checkpoint and 0 in the program")

		want, _ = train(t.TempDir(), 6, 0.2, 0)
		_, warnings = train(dir, 5, 0.2, 0, checkpoint.OverrideHyperparameters())
		require.Empty(t, warnings)
		got, warnings = train(dir, 6, 0.2, 0)
		require.Equal(t, want, got, "as if the run had always had them")
		require.Empty(t, warnings)
	}
}

func TestModelParallelStagesResumeOnlyOnAsManyRanks(t *testing.T) {
	dir := ranks.Dir(t)
	for leg, size := range []int{2, 1, 3, 2} {
		ranks.Run(t, size, func(t *testing.T) {
			run(t, gallop.Config{Strategy: &spy{can: gallop.Capabilities{ModelParallel: true}}}, func(ctx context.Context, acc *gallop.Accelerator) {
				model, rank := newLine(1), float64(acc.Rank())
				opt := optim.NewSGD(nn.Parameters(model), 1+rank)
				schedule := optim.NewScheduler(opt, optim.Constant{})
				require.NoError(t, acc.Prepare(ctx, model, schedule))
				ckpt := acc.Checkpoints(dir, checkpoint.State{"model": model, "opt": opt, "schedule": schedule})
				_, err := ckpt.Resume(ctx)
				switch {
				case leg == 0:
					model.W.Detach().FillScalarInPlace(10 + rank)
					require.NoError(t, ckpt.Save(ctx))
				case size == 2:
					require.NoError(t, err)
					require.Equal(t, []float64{10 + rank}, model.weights())
					require.Equal(t, 1+rank, opt.Groups()[0].LR, "a stage keeps its own rate")
				default:
					require.ErrorContains(t, err, fmt.Sprintf("a world size of 2, and this job's is %d", size))
					require.Equal(t, []float64{0}, model.weights())
				}
			})
		})
	}
}

func TestWhatTrainsAndIsNotSavedIsNamedOnce(t *testing.T) {
	var log strings.Builder
	run(t, loggingTo(&log), func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 1)
		ckpt := acc.Checkpoints(t.TempDir(), checkpoint.State{"model": nn.StateDict(model), "opt": checkpoint.PerRank(opt), "n": checkpoint.Value(new(1))})
		must(ckpt.Resume(ctx))(t)
		require.NoError(t, acc.Checkpoints(t.TempDir(), checkpoint.State{"best": model}).Save(ctx))
		require.Empty(t, log.String())

		prepareLine(ctx, t, acc, 1)
		require.NoError(t, acc.Prepare(ctx, optim.NewScheduler(opt, optim.Constant{})))
		for range 2 {
			require.NoError(t, ckpt.Save(ctx))
		}
	})
	for _, want := range []string{"a prepared model is not all in", "a prepared optimizer is not in", "saved without its scheduler"} {
		require.Equal(t, 1, strings.Count(log.String(), want), log.String())
	}
}

func TestAFinishedRunThatIsStartedAgainSaysSo(t *testing.T) {
	dir := t.TempDir()
	for _, leg := range []struct {
		updates      int
		saves, warns bool
	}{{2, true, false}, {2, true, true}, {2, false, false}, {3, true, false}} {
		var log strings.Builder
		run(t, loggingTo(&log), func(ctx context.Context, acc *gallop.Accelerator) {
			j := newJob(ctx, t, acc, dir, 0)
			must(j.ckpt.Resume(ctx))(t)
			require.NoError(t, j.trainTo(ctx, t, leg.updates))
			if leg.saves {
				require.NoError(t, j.ckpt.Save(ctx))
			}
		})
		require.Equal(t, leg.warns, strings.Contains(log.String(), "nothing was trained"), "%v: %s", leg, &log)
	}
}

func TestLoggingBeforeResumeIsNamed(t *testing.T) {
	dir := t.TempDir() // for the checkpoints and the metrics both
	for leg, early := range []bool{true, false, true} {
		var log strings.Builder
		config := loggingTo(&log)
		config.LogDir = dir
		run(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
			model, opt := prepareLine(ctx, t, acc, 1)
			if early {
				acc.Log(0, "parameters", 1)
			}
			ckpt := acc.Checkpoints(dir, checkpoint.State{"model": model, "opt": opt})
			must(ckpt.Resume(ctx))(t)
			acc.Log(step(ctx, t, acc, opt, [][]float32{{1}}, model.loss).Number, "time", 1)
			require.NoError(t, ckpt.Save(ctx))
		})
		require.Equal(t, leg == 2, strings.Contains(log.String(), "Log was called before Resume"))
	}
}
