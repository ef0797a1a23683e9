package gallop_test

import (
	"context"
	"log/slog"
	"math"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// loggingTo returns settings whose messages go to log.
func loggingTo(log *strings.Builder) gallop.Config {
	return gallop.Config{Device: new(torch.CPU), Logger: slog.New(slog.NewTextHandler(log, nil))}
}

// A finite gradient whose square overflows gets past any check of gradients, and stops Adam for good.
func TestOptimizerStateThatOverflowsEndsTheRunAndSparesItsCheckpoints(t *testing.T) {
	root, runs := ranks.Dir(t), 0
	onRanks(t, 2, gallop.Config{}, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
		model := newLine(2)
		opt := optim.NewAdam(nn.Parameters(model), 0.1)
		require.NoError(t, acc.Prepare(ctx, model, opt))
		runs++
		dir := filepath.Join(root, strconv.Itoa(runs))
		ckpt := acc.Checkpoints(dir, checkpoint.State{"model": model, "opt": opt}, checkpoint.Every(2), checkpoint.Keep(1))
		var err error
		for err == nil && acc.Updates() < 10 {
			gradient := []float32{1, 1}
			if acc.Updates() == 4 {
				gradient[1] = 1e30 // in rank 1's shard
			}
			require.NoError(t, acc.Backward(ctx, model.loss(gradient)))
			must(acc.Step(ctx, opt))(t)
			acc.ZeroGrad(opt)
			require.NoError(t, acc.Update())
			err = ckpt.Tick(ctx)
		}
		require.ErrorIs(t, err, checkpoint.ErrNonFinite)
		require.ErrorContains(t, err, `step 6: the state has turned non-finite: opt has +Inf in "w.exp_avg_sq"`)
		acc.RequestStop()
		require.ErrorIs(t, ckpt.Tick(ctx), checkpoint.ErrNonFinite)
		require.Equal(t, 4, must(ckpt.Resume(ctx))(t).Step)
	})
}

func TestARunThatEndsPoisonedFails(t *testing.T) {
	type masked struct {
		line
		Mask, Stat *torch.Tensor `nn:",buffer"`
	}
	for name, c := range map[string]struct {
		spoil  func(context.Context, *gallop.Accelerator, *masked)
		found  string
		failed bool
	}{
		"nothing": {func(context.Context, *gallop.Accelerator, *masked) {}, "", false},
		"a weight": {func(_ context.Context, _ *gallop.Accelerator, m *masked) {
			m.W.Detach().FillScalarInPlace(math.Inf(-1))
		}, "-Inf in", true},
		"a buffer": {func(_ context.Context, _ *gallop.Accelerator, m *masked) { m.Stat.FillScalarInPlace(math.NaN()) }, "NaN in", true},
		"a buffer that may be a mask": {
			func(_ context.Context, _ *gallop.Accelerator, m *masked) { m.Stat.FillScalarInPlace(math.Inf(-1)) }, "-Inf in", false,
		},
		"a model that was left for another": {func(ctx context.Context, acc *gallop.Accelerator, m *masked) {
			m.W.Detach().FillScalarInPlace(math.NaN())
			prepareLine(ctx, t, acc, 1)
		}, "NaN in", false},
		"what a save has reported": {func(ctx context.Context, acc *gallop.Accelerator, m *masked) {
			m.W.Detach().FillScalarInPlace(math.NaN())
			require.ErrorIs(t, acc.Checkpoints(t.TempDir(), checkpoint.State{"model": m}).Save(ctx), checkpoint.ErrNonFinite)
		}, "NaN in", false},
	} {
		var log strings.Builder
		err := gallop.Run(t.Context(), loggingTo(&log), func(ctx context.Context, acc *gallop.Accelerator) error {
			model := &masked{*newLine(1), torch.FromScalar(math.Inf(-1)), torch.FromScalar(0.0)}
			opt := optim.NewSGD(nn.Parameters(model), 1)
			require.NoError(t, acc.Prepare(ctx, model, opt))
			step(ctx, t, acc, opt, [][]float32{{1}}, model.loss)
			c.spoil(ctx, acc, model)
			return nil
		})
		if c.failed {
			require.ErrorIs(t, err, checkpoint.ErrNonFinite, name)
			require.ErrorContains(t, err, c.found)
		} else {
			require.NoError(t, err, name)
		}
		require.Equal(t, c.found == "", log.Len() == 0, "%s: %s", name, &log)
		require.Contains(t, log.String(), c.found)
	}
}

// blindStore is a strategy with a store of its own, which takes anything.
type blindStore struct {
	gallop.Strategy
	gallop.CheckpointStore
	saves int
}

func (b *blindStore) Close() error { return nil }

func (b *blindStore) OpenCheckpoints(context.Context, string, ...checkpoint.Option) (gallop.CheckpointStore, error) {
	return b, nil
}

func (b *blindStore) Save(context.Context, int, checkpoint.State, float64) error {
	b.saves++
	return nil
}

func TestAStrategysOwnStoreGetsNoPoisonedState(t *testing.T) {
	config, store := loggingTo(new(strings.Builder)), &blindStore{Strategy: gallop.Local()}
	config.Strategy = store
	run(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
		model, _ := prepareLine(ctx, t, acc, 1)
		ckpt := acc.Checkpoints("anywhere", checkpoint.State{"model": model})
		require.NoError(t, ckpt.Save(ctx))
		model.W.Detach().FillScalarInPlace(math.NaN())
		require.ErrorIs(t, ckpt.Save(ctx), checkpoint.ErrNonFinite)
	})
	require.Equal(t, 1, store.saves)
}
