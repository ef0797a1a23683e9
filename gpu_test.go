package gallop_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"math"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// trainsAndResumes runs on whatever device the Accelerator chooses.
func trainsAndResumes(t *testing.T, size int, device string) {
	dir := ranks.Dir(t)
	ranks.Run(t, size, func(t *testing.T) {
		for i, precision := range []amp.Precision{amp.Float32, amp.BFloat16, amp.Float16, amp.Float8} {
			if precision == amp.Float8 && device == "cuda" && amp.CheckSupport(torch.CUDA(0), precision) != nil && !gpu.Simulated() {
				continue // a GPU from before 2022
			}
			var results []map[string]*torch.Tensor
			for _, leg := range []struct {
				folder string
				to     int
			}{{"unbroken", 6}, {"broken", 3}, {"broken", 6}} {
				config := gallop.Config{Precision: precision, Scaler: scaled.Scaler, CUDA: cuda.Config{Deterministic: device == "cuda"}}
				if device == "cpu" {
					config.Device = new(torch.CPU)
				}
				if i%2 == 1 {
					config.Strategy = ddp.NewShardedStrategy(ddp.Config{})
				}
				require.NoError(t, gallop.Run(t.Context(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
					j := newJob(ctx, t, acc, filepath.Join(dir, fmt.Sprint(leg.folder, precision)), 0.3)
					must(j.ckpt.Resume(ctx))(t)
					before := nn.Parameters(j.model)[0].Tensor.Detach().Clone()
					require.NoError(t, j.trainTo(ctx, t, leg.to))
					require.Equal(t, device, before.Device().Type())
					require.False(t, before.Equal(nn.Parameters(j.model)[0].Tensor))
					results = append(results, nn.StateDict(j.model))
					return j.ckpt.Save(ctx)
				}))
			}
			oracle.EqualDicts(t, results[0], results[2])
		}
	})
}

func TestEveryPrecisionTrainsAndResumes(t *testing.T) { trainsAndResumes(t, 2, "cpu") }

// With one GPU, the ranks share it.
func TestGPUEveryPrecisionTrainsAndResumes(t *testing.T) {
	gpu.Need(t, 1)
	t.Parallel()
	trainsAndResumes(t, 2, "cuda")
}

type labelled struct{ X, Y *torch.Tensor }

// newConvNet has a layer of each kind for which a GPU has libraries of its own.
func newConvNet() *nn.Sequential {
	return nn.NewSequential(
		nn.NewConv1d(4, 16, 3, nn.WithBias(false)), nn.NewBatchNorm(16), nn.NewGELU(),
		nn.Func(func(x *torch.Tensor) *torch.Tensor {
			heads := x.Transpose(1, 2).Unsqueeze(1).Contiguous()
			return nn.Attention(heads, heads, heads, nn.WithCausal(true)).Flatten(1)
		}),
		nn.NewLayerNorm(128), nn.NewLinear(128, 16),
	)
}

const trainConvNetInPyTorch = `
	class Attention(nn.Module):
		def forward(self, x):
			heads = x.transpose(1, 2).unsqueeze(1).contiguous()
			return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).flatten(1)
	torch.backends.cudnn.allow_tf32 = False
	m = nn.Sequential(nn.Conv1d(4, 16, 3, bias=False), nn.BatchNorm1d(16), nn.GELU(), Attention(), nn.LayerNorm(128), nn.Linear(128, 16))
	m.load_state_dict(first)
	opt = torch.optim.SGD(m.to(device).parameters(), 0.1, momentum=0.9)
	for step in range(5):
		opt.zero_grad()
		with torch.autocast(device, torch.bfloat16, enabled=bf16):
			loss = F.cross_entropy(m(x.to(device)), y.to(device))
		loss.backward()
		nn.utils.clip_grad_norm_(m.parameters(), 1)
		opt.step()`

func labelledRows(rows int) labelled {
	source := torch.NewGenerator(torch.CPU, 1)
	return labelled{torch.Randn([]int{rows, 4, 10}, source), torch.Arange(rows).RemainderScalar(16)}
}

// Two ranks with half a batch each, against one PyTorch process: on the same card, if it is real.
func TestGPUTrainingMatchesPyTorch(t *testing.T) {
	gpu.Need(t, 1)
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		for _, c := range []struct {
			precision amp.Precision
			tolerance float64
		}{{amp.Float32, 1e-4}, {amp.BFloat16, 0.02}} {
			config := gallop.Config{Precision: c.precision, CUDA: cuda.Config{TF32: cuda.TF32Nowhere}}
			runOnGPU(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
				model, all := newConvNet(), labelledRows(16)
				vars := oracle.Vars{"first": nn.StateDict(nn.Clone(model)), "x": all.X, "y": all.Y, "bf16": c.precision == amp.BFloat16, "device": "cuda"}
				opt := optim.NewSGD(nn.Parameters(model), 0.1, optim.Momentum(0.9))
				require.NoError(t, acc.Prepare(ctx, model, opt))
				mine := labelled{all.X.Chunk(2, 0)[acc.Rank()].To(acc.Device()), all.Y.Chunk(2, 0)[acc.Rank()].To(acc.Device())}
				for range 5 {
					step(ctx, t, acc, opt, []labelled{mine}, crossEntropyOf(model), gallop.ClipNorm(1))
				}
				if gpu.Simulated() {
					vars["device"] = "cpu"
				}
				if acc.IsMain() {
					oracle.CloseDicts(t, oracle.Run(t, trainConvNetInPyTorch, vars).Dict("m.state_dict()"), nn.StateDict(model), c.tolerance)
				}
			})
		}
	})
}

func crossEntropyOf(model nn.Layer) func(labelled) *torch.Tensor {
	return func(b labelled) *torch.Tensor { return nn.CrossEntropy(model.Forward(b.X), b.Y) }
}

func runOnGPU(t *testing.T, config gallop.Config, body func(ctx context.Context, acc *gallop.Accelerator)) {
	t.Helper()
	require.NoError(t, gallop.Run(t.Context(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
		require.Equal(t, "cuda", acc.Device().Type())
		body(ctx, acc)
		return acc.Barrier(ctx)
	}))
}

// The whole loop counts: the loader, the update and Tick. It runs past the point at which the
// gradient scaler must look at its scale.
func TestSimulatedSteadyStepDoesNotWaitForTheGPU(t *testing.T) {
	gpu.NeedSimulated(t, 2)
	for _, size := range []int{1, 2} {
		for _, precision := range []amp.Precision{amp.Float32, amp.BFloat16, amp.Float16, amp.Float8} {
			t.Run(fmt.Sprint(size, precision), func(t *testing.T) {
				t.Parallel()
				dir := ranks.Dir(t)
				ranks.Run(t, size, func(t *testing.T) {
					for i, strategy := range []gallop.Strategy{nil, ddp.NewShardedStrategy(ddp.Config{})} {
						runOnGPU(t, gallop.Config{Precision: precision, Strategy: strategy}, func(ctx context.Context, acc *gallop.Accelerator) {
							stepsDoNotWait(ctx, t, acc, filepath.Join(dir, fmt.Sprint(i)))
						})
					}
				})
			})
		}
	}
}

func stepsDoNotWait(ctx context.Context, t *testing.T, acc *gallop.Accelerator, dir string) {
	model := nn.NewSequential(newConvNet(), nn.NewDropout(0.1))
	opt := optim.NewAdamW(nn.Parameters(model), 1e-3)
	require.NoError(t, acc.Prepare(ctx, model, opt))
	if acc.Precision() != amp.Float16 { // where it must learn whether each step was applied
		require.NoError(t, acc.Prepare(ctx, optim.NewScheduler(opt, optim.Cosine{Steps: 100})))
	}
	ckpt := acc.Checkpoints(dir, checkpoint.State{"model": model})
	loader := gallop.PrepareLoader(acc, data.FromTensors(labelledRows(40*4*acc.WorldSize())), data.Config{BatchSize: 2, Workers: 1})
	train := func(steps int) {
		for window, err := range loader.Windows(ctx, 2) {
			require.NoError(t, err)
			step(ctx, t, acc, opt, window, crossEntropyOf(model), gallop.ClipNorm(1), gallop.ClipValue(1),
				gallop.WeightBy(func(b labelled) int { return b.Y.Size(0) }))
			require.NoError(t, ckpt.Tick(ctx))
			if acc.Updates() == steps {
				return
			}
		}
	}
	train(1)
	gpu.RequireNoHostWait(t, func() { train(40) })
	require.Equal(t, 40, acc.Updates())
}

// A learning rate is a number on the host, so a schedule must learn whether each step overflowed.
func TestSimulatedFloat16WithASchedulerWaitsOnceAStep(t *testing.T) {
	gpu.NeedSimulated(t, 1)
	runOnGPU(t, scaled, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 4)
		require.NoError(t, acc.Prepare(ctx, optim.NewScheduler(opt, optim.Cosine{Steps: 100})))
		waits, _ := gpu.HostWaits(func() {
			for range 5 {
				step(ctx, t, acc, opt, []int{0}, func(int) *torch.Tensor { return model.W.Sum() })
			}
		})
		require.Equal(t, 5, waits)
	})
}

func TestGPUScaleCollapsesAtTheSameUpdateAsOnTheCPU(t *testing.T) {
	var updates []int
	for _, device := range []torch.Device{torch.CPU, gpu.Need(t, 1)} {
		err := gallop.Run(t.Context(), gallop.Config{Precision: amp.Float16, Device: &device}, func(ctx context.Context, acc *gallop.Accelerator) error {
			model, opt := prepareLine(ctx, t, acc, 1)
			defer func() { updates = append(updates, acc.Updates()) }()
			for acc.Updates() < 200 {
				factor := map[bool]float64{true: 1, false: math.NaN()}[acc.Updates() < 45]
				loss := func(int) *torch.Tensor { return model.W.MulScalar(factor).Sum() }
				if _, err := gallop.TrainStep(ctx, acc, opt, []int{0}, loss); err != nil {
					return err
				}
			}
			return nil
		})
		require.ErrorIs(t, err, amp.ErrScaleCollapsed)
	}
	require.Equal(t, updates[0], updates[1])
}

// Whichever call of the last update fails, and on whichever rank, the only checkpoint stays the old
// one. The other rank's NCCL reports nothing.
func TestSimulatedNCCLFailureCommitsNoCheckpoint(t *testing.T) {
	gpu.NeedSimulated(t, 2)
	for _, c := range []struct {
		victim, healthyCalls int
		sharded, background  bool
	}{{0, 0, false, false}, {1, 0, false, true}, {1, 0, true, false}, {0, 1, true, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			t.Parallel()
			dir := ranks.Dir(t)
			ranks.Run(t, 2, func(t *testing.T) {
				var config gallop.Config
				if c.sharded {
					config.Strategy = ddp.NewShardedStrategy(ddp.Config{})
				}
				options := []checkpoint.Option{checkpoint.Every(2), checkpoint.Keep(1)}
				if c.background {
					options = append(options, checkpoint.InBackground())
				}
				err := gallop.Run(t.Context(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
					j := newJob(ctx, t, acc, dir, 0, options...)
					require.NoError(t, j.trainTo(ctx, t, 3))
					if acc.Rank() == c.victim {
						gpu.FailNCCL(c.healthyCalls)
					}
					return j.trainTo(ctx, t, 4)
				})
				require.ErrorContains(t, err, fmt.Sprintf("failed on rank %d: NCCL", c.victim))
			})
			saved, err := filepath.Glob(filepath.Join(dir, "step-*"))
			require.NoError(t, err)
			require.Equal(t, []string{filepath.Join(dir, "step-00000002")}, saved)
		})
	}
}

func TestSimulatedRunDoesNotEndWellAfterItsLastReductionFails(t *testing.T) {
	gpu.NeedSimulated(t, 2)
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		err := gallop.Run(t.Context(), gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) error {
			model, opt := prepareLine(ctx, t, acc, 4)
			gpu.FailNCCL(0)
			step(ctx, t, acc, opt, []int{0}, func(int) *torch.Tensor { return model.W.Sum() })
			return nil
		})
		require.ErrorContains(t, err, "NCCL")
	})
}

func TestSimulatedSynchronizeFailsOnEveryRankIfOneRanksNCCLHas(t *testing.T) {
	gpu.NeedSimulated(t, 2)
	t.Parallel()
	ranks.Run(t, 2, func(t *testing.T) {
		err := gallop.Run(t.Context(), gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) error {
			model, opt := prepareLine(ctx, t, acc, 4)
			if acc.Rank() == 1 {
				gpu.FailNCCL(0)
			}
			step(ctx, t, acc, opt, []int{0}, func(int) *torch.Tensor { return model.W.Sum() })
			err := acc.Synchronize(ctx)
			require.ErrorContains(t, err, "failed on rank 1: NCCL")
			return err
		})
		require.Error(t, err)
	})
}

// CUDA takes hundreds of megabytes on each GPU that a process so much as touches.
func TestSimulatedRankStartsCUDAOnItsOwnGPUOnly(t *testing.T) {
	gpu.NeedSimulated(t, 2)
	t.Parallel()
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		for i, strategy := range []gallop.Strategy{nil, ddp.NewShardedStrategy(ddp.Config{})} {
			runOnGPU(t, gallop.Config{Precision: amp.Float16, Strategy: strategy}, func(ctx context.Context, acc *gallop.Accelerator) {
				j := newJob(ctx, t, acc, filepath.Join(dir, fmt.Sprint(i)), 0.1, checkpoint.Every(2), checkpoint.InBackground())
				require.NoError(t, j.trainTo(ctx, t, 5))
			})
		}
		native.Collect()
		require.Equal(t, []torch.Device{torch.CUDA(ranks.Rank())}, gpu.Started())
	})
}

func TestSimulatedFloat8SaysThatItIsSlow(t *testing.T) {
	gpu.NeedSimulated(t, 1)
	var log bytes.Buffer
	runOnGPU(t, gallop.Config{Precision: amp.Float8, Logger: slog.New(slog.NewTextHandler(&log, nil))}, func(context.Context, *gallop.Accelerator) {})
	require.Contains(t, log.String(), "slower than bf16")
}
