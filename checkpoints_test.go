package gallop_test

import (
	"bufio"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/rng"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// job trains on the numbers 0 to 23, and has a bit of everything that a checkpoint must hold.
type job struct {
	acc    *gallop.Accelerator
	model  *nn.Sequential
	opt    optim.Optimizer
	loader *data.Loader[*torch.Tensor]
	ckpt   *gallop.Checkpoints
	seen   []int
}

func newJob(ctx context.Context, t *testing.T, acc *gallop.Accelerator, dir string, dropout float64, options ...checkpoint.Option) *job {
	t.Helper()
	j := &job{acc: acc, model: nn.NewSequential(nn.NewLinear(1, 6), nn.NewDropout(dropout), nn.NewLinear(6, 1))}
	j.opt = optim.NewAdamW(nn.Parameters(j.model), 0.01)
	schedule := optim.NewScheduler(j.opt, optim.Cosine{Steps: 30})
	require.NoError(t, acc.Prepare(ctx, j.model, schedule))
	j.loader = gallop.PrepareLoader(acc, data.FromTensors(torch.Arange(24)), data.Config{BatchSize: 6 / acc.WorldSize(), Shuffle: true})
	j.ckpt = acc.Checkpoints(dir, checkpoint.State{"model": j.model, "opt": j.opt, "schedule": schedule, "data": j.loader}, options...)
	return j
}

func (j *job) trainTo(ctx context.Context, t *testing.T, updates int) error {
	for j.acc.Updates() < updates {
		for window, err := range j.loader.Windows(ctx, 1) {
			require.NoError(t, err)
			j.seen = append(j.seen, torch.ToSlice[int](window[0])...)
			result := step(ctx, t, j.acc, j.opt, window, func(numbers *torch.Tensor) *torch.Tensor {
				x := numbers.DivScalar(24.0).Unsqueeze(1)
				return nn.MSE(j.model.Forward(x), x.Square())
			})
			j.acc.Log(result.Number, "loss", result.Loss)
			if err := j.ckpt.Tick(ctx); err != nil || result.Number == updates {
				return err
			}
		}
	}
	return nil
}

func TestASignalToOneRankStopsAllAndTheResumedRunIsExact(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		config := scaled
		config.Scaler.GrowthInterval = 3
		var want, got map[string]*torch.Tensor
		var wantSeen, gotSeen []int
		var wantNext, gotNext string
		next := func(acc *gallop.Accelerator) string {
			return fmt.Sprint(torch.Rand([]int{3}), rng.Default().Uint64(), acc.Scaler().CurrentScale())
		}
		run(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
			j := newJob(ctx, t, acc, filepath.Join(dir, "unbroken"), 0.3)
			require.NoError(t, j.trainTo(ctx, t, 12))
			want, wantSeen, wantNext = nn.StateDict(j.model), j.seen, next(acc)
		})
		config.LogDir = filepath.Join(dir, "logs")
		run(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
			j := newJob(ctx, t, acc, filepath.Join(dir, "broken"), 0.3, checkpoint.InBackground())
			require.NoError(t, j.trainTo(ctx, t, 7))
			var err error
			for i := 0; err == nil; i++ { // until the signals, of which repeats are one request, have arrived
				signal := []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGINT, 0}[min(i, 3)]
				if acc.Rank() == 1 {
					require.NoError(t, syscall.Kill(os.Getpid(), signal))
				}
				err = j.ckpt.Tick(ctx)
			}
			require.ErrorIs(t, err, gallop.ErrStopped)
			require.ErrorContains(t, err, "step 7")
			acc.Log(8, "loss", 0) // as a run that was killed after its last checkpoint
			gotSeen = j.seen
		})
		run(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
			j := newJob(ctx, t, acc, filepath.Join(dir, "broken"), 0.3)
			require.Equal(t, 7, must(j.ckpt.Resume(ctx))(t).Step)
			require.NoError(t, j.trainTo(ctx, t, 12))
			got, gotSeen, gotNext = nn.StateDict(j.model), append(gotSeen, j.seen...), next(acc)
		})
		oracle.EqualDicts(t, want, got)
		require.Equal(t, wantSeen, gotSeen)
		require.Equal(t, wantNext, gotNext)
	})
	require.Equal(t, 12, strings.Count(string(must(os.ReadFile(filepath.Join(dir, "logs", "metrics.jsonl")))(t)), "\n"))
}

func TestResumeAtOtherWorldSizesAndStrategies(t *testing.T) {
	dir := ranks.Dir(t)
	for i, leg := range []struct {
		ranks   int
		sharded bool
	}{{2, true}, {3, false}, {1, false}, {3, true}} {
		ranks.Run(t, leg.ranks, func(t *testing.T) {
			var config gallop.Config
			if leg.sharded {
				config.Strategy = ddp.NewShardedStrategy(ddp.Config{})
			}
			run(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
				j := newJob(ctx, t, acc, dir, 0)
				must(j.ckpt.Resume(ctx))(t)
				require.Equal(t, 3*i, acc.Updates())
				draws := map[float64]bool{}
				for _, draw := range must(dist.AllGatherValues(ctx, acc.Group(), torch.Rand(nil).Item()))(t) {
					draws[draw] = true
				}
				require.Len(t, draws, leg.ranks, "a new rank has a stream of its own")
				require.NoError(t, j.trainTo(ctx, t, 3*i+3))
				require.NoError(t, j.ckpt.Save(ctx))
			})
		})
	}
	var want map[string]*torch.Tensor
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		j := newJob(ctx, t, acc, t.TempDir(), 0)
		require.NoError(t, j.trainTo(ctx, t, 12))
		want = nn.StateDict(j.model)
	})
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		j := newJob(ctx, t, acc, t.TempDir(), 0)
		require.Equal(t, 12, must(j.ckpt.ResumeOrFork(ctx, dir))(t).Step)
		oracle.CloseDicts(t, want, nn.StateDict(j.model), 1e-5)
		require.NoError(t, j.trainTo(ctx, t, 13))
		require.NoError(t, j.ckpt.Save(ctx))
		require.Equal(t, 13, must(j.ckpt.ResumeOrFork(ctx, dir))(t).Step, "its own comes first")
	})
}

func TestACheckpointResumesAtAnotherPrecision(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		var left map[string]*torch.Tensor
		for i, c := range []struct {
			precision amp.Precision
			warns     bool
		}{{amp.BFloat16, false}, {amp.Float16, true}, {amp.Float16, false}, {amp.Float32, false}, {amp.Float16, true}} {
			var log strings.Builder
			config := gallop.Config{Precision: c.precision, Scaler: amp.ScalerConfig{InitialScale: 64}, Logger: slog.New(slog.NewTextHandler(&log, nil))}
			run(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
				j := newJob(ctx, t, acc, dir, 0)
				must(j.ckpt.Resume(ctx))(t)
				require.Equal(t, 2*i, acc.Updates())
				if left != nil {
					oracle.EqualDicts(t, left, nn.StateDict(j.model))
				}
				require.NoError(t, j.trainTo(ctx, t, 2*i+2))
				require.NoError(t, j.ckpt.Save(ctx))
				if left != nil {
					require.NotEqual(t, left["2.bias"].Item(), nn.StateDict(j.model)["2.bias"].Item())
				}
				left = nn.StateDict(j.model)
				require.Equal(t, c.warns && acc.IsMain(), strings.Contains(log.String(), "the loss scale starts afresh"), "%s", &log)
			})
		}
	})
}

func TestCheckpointsRefuse(t *testing.T) {
	dir := t.TempDir()
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 1)
		require.ErrorContains(t, acc.Checkpoints(dir, checkpoint.State{"gallop.x": model}).Save(ctx), "are Gallop's")
		ckpt := acc.Checkpoints(dir, checkpoint.State{"model": model})
		require.NoError(t, acc.Backward(ctx, model.loss([]float32{1})))
		require.ErrorContains(t, ckpt.Save(ctx), "half accumulated")
		must(acc.Step(ctx, opt))(t)
		require.NoError(t, acc.Update())
		acc.RequestStop()
		require.ErrorIs(t, ckpt.Tick(ctx), gallop.ErrStopped)
	})
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		require.ErrorContains(t, newJob(ctx, t, acc, dir, 0).trainTo(ctx, t, 1), "another run's checkpoints")
	})
}

func TestRankZeroAloneCannotSave(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		done := filepath.Join(dir, "done")
		run(t, gallop.Config{Dist: dist.Config{Timeout: 4 * time.Second}}, func(ctx context.Context, acc *gallop.Accelerator) {
			j := newJob(ctx, t, acc, dir, 0)
			require.NoError(t, j.trainTo(ctx, t, 1))
			if !acc.IsMain() {
				require.Eventually(t, func() bool { _, err := os.Stat(done); return err == nil }, time.Minute, 50*time.Millisecond)
				return
			}
			err := j.ckpt.Save(ctx)
			require.NoError(t, os.WriteFile(done, nil, 0o644))
			require.ErrorIs(t, err, dist.ErrTimeout)
			require.ErrorContains(t, err, "saving a checkpoint")
			require.ErrorContains(t, err, "rank 1")
		})
	})
}

func TestASecondInterruptEndsALoneProcess(t *testing.T) {
	if inChild() {
		run(t, gallop.Config{}, func(_ context.Context, acc *gallop.Accelerator) {
			acc.Checkpoints("unused", nil)
			acc.Logger().Info("listening")
			time.Sleep(time.Minute)
		})
		return
	}
	cmd := child(t)
	lines := bufio.NewScanner(must(cmd.StderrPipe())(t))
	require.NoError(t, cmd.Start())
	for _, want := range []string{"listening", "stopping after this update"} {
		require.True(t, lines.Scan())
		require.Contains(t, lines.Text(), want)
		require.NoError(t, cmd.Process.Signal(syscall.SIGINT))
	}
	require.ErrorContains(t, cmd.Wait(), "exit status 130")
}

func TestASchedulerThatIsLeftOutIsNamed(t *testing.T) {
	for _, included := range []bool{false, true} {
		var log strings.Builder
		run(t, gallop.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))}, func(ctx context.Context, acc *gallop.Accelerator) {
			model, opt := prepareLine(ctx, t, acc, 1)
			scheduler := optim.NewScheduler(opt, optim.Cosine{Steps: 30})
			require.NoError(t, acc.Prepare(ctx, scheduler))
			state := checkpoint.State{"model": model, "opt": opt}
			if included {
				state["schedule"] = scheduler
			}
			must(acc.Checkpoints(t.TempDir(), state).Resume(ctx))(t)
		})
		require.Equal(t, !included, strings.Contains(log.String(), "optimizer=opt"), log.String())
	}
}
