package gallop_test

import (
	"context"
	"maps"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/lora"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

type probe struct {
	Base *nn.Linear
	Norm *nn.BatchNorm
	Head *nn.Linear
}

// withProbe calls body with a prepared model, of which only the head trains, after change has had its turn.
func withProbe(t *testing.T, dir string, change func(*probe), body func(m *probe, ckpt *gallop.Checkpoints, step func())) {
	require.NoError(t, gallop.Run(t.Context(), gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) error {
		m := &probe{nn.NewLinear(5, 4), nn.NewBatchNorm(4), nn.NewLinear(4, 1)}
		nn.Freeze(m)
		nn.Unfreeze(m.Head)
		torch.NoGrad(func() { change(m) })
		opt := optim.NewAdamW(nn.Parameters(m), 0.1)
		require.NoError(t, acc.Prepare(ctx, m, opt))
		body(m, acc.Checkpoints(dir, checkpoint.State{"model": gallop.Trainable(m), "opt": opt}), func() {
			_, err := gallop.TrainStep(ctx, acc, opt, []*torch.Tensor{torch.Randn([]int{8, 5})}, func(x *torch.Tensor) *torch.Tensor {
				return m.Head.Forward(m.Norm.Forward(m.Base.Forward(x))).Square().Mean()
			})
			require.NoError(t, err)
		})
		return nil
	}))
}

func TestTrainableLeavesOutTheBaseAndNoticesAnother(t *testing.T) {
	dir, same := t.TempDir(), func(*probe) {}
	var want map[string]*torch.Tensor
	withProbe(t, dir, same, func(m *probe, ckpt *gallop.Checkpoints, step func()) {
		step()
		require.NoError(t, ckpt.Save(t.Context()))
		step()
		want = nn.StateDict(m)
	})
	saved, err := weights.Load(t.Context(), filepath.Join(dir, "step-00000001", "model.safetensors"))
	require.NoError(t, err)
	assert.Equal(t, []string{"head.bias", "head.weight", "norm.num_batches_tracked", "norm.running_mean", "norm.running_var"}, slices.Sorted(maps.Keys(saved)))
	withProbe(t, dir, same, func(m *probe, ckpt *gallop.Checkpoints, step func()) {
		_, err := ckpt.Resume(t.Context())
		require.NoError(t, err)
		step()
		oracle.EqualDicts(t, want, nn.StateDict(m))
	})

	for name, change := range map[string]func(*probe){
		"one element":     func(m *probe) { m.Base.Weight.Index(3, 4).MulScalarInPlace(1.02) },
		"rows reversed":   func(m *probe) { m.Base.Weight.CopyInPlace(m.Base.Weight.Flip(0)) },
		"columns rotated": func(m *probe) { m.Base.Weight.CopyInPlace(m.Base.Weight.Roll([]int{1}, torch.Arg("dims", []int{1}))) },
		"a tensor fewer":  func(m *probe) { m.Base.Bias = nil },
	} {
		withProbe(t, dir, change, func(m *probe, ckpt *gallop.Checkpoints, _ func()) {
			before := nn.Clone(m)
			_, err := ckpt.Resume(t.Context())
			assert.ErrorContains(t, err, "trained on a different base", name)
			oracle.EqualDicts(t, nn.StateDict(before), nn.StateDict(m))
		})
	}
}

func TestTrainableKeepsWhateverHasTrained(t *testing.T) {
	dir := t.TempDir()
	var want map[string]*torch.Tensor
	withProbe(t, dir, func(*probe) {}, func(m *probe, ckpt *gallop.Checkpoints, step func()) {
		step()
		require.NoError(t, ckpt.Tick(t.Context()))
		nn.Unfreeze(m.Base)
		step()
		nn.Freeze(m.Base) // no save has seen it train
		step()
		require.NoError(t, ckpt.Save(t.Context()))
		want = nn.StateDict(m)
	})
	withProbe(t, dir, func(*probe) {}, func(m *probe, ckpt *gallop.Checkpoints, _ func()) {
		_, err := ckpt.Resume(t.Context())
		require.NoError(t, err)
		oracle.EqualDicts(t, want, nn.StateDict(m))
		assert.False(t, m.Base.Weight.RequiresGrad())
	})
}

func TestTrainableResumesALayerThatWasUnfrozenOnTheWay(t *testing.T) {
	dir := t.TempDir()
	var want map[string]*torch.Tensor
	withProbe(t, dir, func(*probe) {}, func(m *probe, ckpt *gallop.Checkpoints, step func()) {
		_, err := ckpt.Resume(t.Context())
		require.NoError(t, err)
		step()
		nn.Unfreeze(m.Base)
		step()
		require.NoError(t, ckpt.Save(t.Context()))
		step()
		want = nn.StateDict(m)
	})
	withProbe(t, dir, func(*probe) {}, func(m *probe, ckpt *gallop.Checkpoints, step func()) {
		_, err := ckpt.Resume(t.Context())
		require.NoError(t, err)
		step()
		oracle.EqualDicts(t, want, nn.StateDict(m))
	})
}

func TestTrainableNoticesAnotherScaleOfAnAdapter(t *testing.T) {
	dir := t.TempDir()
	withAlpha := func(alpha float64) func(*probe) {
		return func(m *probe) {
			_, err := lora.Add(m, lora.Config{Alpha: alpha})
			require.NoError(t, err)
		}
	}
	withProbe(t, dir, withAlpha(16), func(_ *probe, ckpt *gallop.Checkpoints, _ func()) { require.NoError(t, ckpt.Save(t.Context())) })
	withProbe(t, dir, withAlpha(4), func(_ *probe, ckpt *gallop.Checkpoints, _ func()) {
		_, err := ckpt.Resume(t.Context())
		assert.ErrorContains(t, err, "was trained with a LoRA scale of 2, and now has a LoRA scale of 0.5")
	})
}
