package gallop_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
)

func TestAFailedTrainStepLeavesNoTrace(t *testing.T) {
	run(t, scaled, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 2)
		ckpt := acc.Checkpoints(t.TempDir(), checkpoint.State{"model": model})
		for i, c := range []struct {
			window [][]float32
			option gallop.StepOption
		}{
			{[][]float32{{5, 5}}, gallop.ClipNorm(-1)}, // after unscaling
			{[][]float32{{5, 5}, {1, 2, 3}}, nil},      // after accumulating
		} {
			_, err := gallop.TrainStep(ctx, acc, opt, c.window, model.loss, c.option)
			require.Error(t, err)
			require.Equal(t, i+1, step(ctx, t, acc, opt, [][]float32{{1, 2}}, model.loss).Number)
			require.Equal(t, []float64{-float64(i + 1), -2 * float64(i+1)}, model.weights())

			_, err = gallop.TrainStep(ctx, acc, opt, c.window, model.loss, c.option)
			require.Error(t, err)
			require.NoError(t, ckpt.Save(ctx), "the run can still be saved")
		}
	})
}

func TestScaledGradientsAreNeverTakenForUnscaledOnes(t *testing.T) {
	run(t, scaled, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 1)
		measure := func() error {
			acc.ZeroGrad(opt)
			require.NoError(t, acc.Backward(ctx, model.loss([]float32{1})))
			return acc.Unscale(ctx, opt)
		}
		require.NoError(t, measure()) // and the loop goes on to the next batch, with no Update
		require.ErrorContains(t, measure(), "call Update")
		_, err := acc.Step(ctx, opt)
		require.ErrorContains(t, err, "call Update")

		require.NoError(t, acc.Update())
		require.NoError(t, measure())
		must(acc.Step(ctx, opt))(t)
		require.Equal(t, []float64{-1}, model.weights())
	})
}

func TestUpdateDoesNotHideGradientsThatWereNotAveraged(t *testing.T) {
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 1)
		ckpt := acc.Checkpoints(t.TempDir(), checkpoint.State{"model": model})
		require.NoError(t, acc.NoSync(func() error { return acc.Backward(ctx, model.loss([]float32{1})) }))
		require.NoError(t, acc.Update())
		_, err := acc.Step(ctx, opt)
		require.ErrorContains(t, err, "inside NoSync")
		require.ErrorContains(t, ckpt.Save(ctx), "half accumulated")
		acc.ZeroGrad(opt)
		require.NoError(t, ckpt.Save(ctx))
	})
}

// Such a loop counts no updates, so no save would ever be due, and a signal could not be answered.
func TestTickRefusesALoopThatNeverCallsUpdate(t *testing.T) {
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 1)
		require.NoError(t, acc.Backward(ctx, model.loss([]float32{1})))
		must(acc.Step(ctx, opt))(t)
		require.ErrorContains(t, acc.Checkpoints(t.TempDir(), checkpoint.State{"model": model}).Tick(ctx), "Update")
	})
}

func TestClippingEachMicroBatchIsRefusedInFloat16(t *testing.T) {
	run(t, scaled, func(ctx context.Context, acc *gallop.Accelerator) {
		model, opt := prepareLine(ctx, t, acc, 1)
		require.NoError(t, acc.Backward(ctx, model.loss([]float32{1})))
		must(acc.ClipGradNorm(ctx, opt, 5))(t)
		require.NoError(t, acc.Backward(ctx, model.loss([]float32{1}))) // adds 1024 to 1
		_, err := acc.ClipGradNorm(ctx, opt, 5)
		require.ErrorContains(t, err, "after the last Backward")
	})
}

func TestTickRefusesGradientsThatNoSyncHolds(t *testing.T) {
	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		model, _ := prepareLine(ctx, t, acc, 1)
		require.NoError(t, acc.NoSync(func() error { return acc.Backward(ctx, model.loss([]float32{1})) }))
		require.NoError(t, acc.Update())
		require.ErrorContains(t, acc.Checkpoints(t.TempDir(), checkpoint.State{"model": model}).Tick(ctx), "NoSync")
	})
}
