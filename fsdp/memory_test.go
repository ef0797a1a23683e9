package fsdp_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/internal/testing/solo"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

const towerMiB = 128

// newTower has 32 layers of 4 MiB.
func newTower() *nn.Sequential {
	var layers []nn.Layer
	for range towerMiB / 4 {
		layers = append(layers, nn.NewLinear(1024, 1024))
	}
	return nn.NewSequential(layers...)
}

// Each process measures its own peak, so the run that resumes is another than the one that saved.
func TestSlowSavingResumingAndExportingNeedLittleMoreThanTraining(t *testing.T) {
	// With AdamW, training needs four times the weights, of which a rank has these shares.
	for i, c := range []struct {
		strategy string
		share    float64
	}{{"ddp", 4}, {"sharded", 2.5}, {"fsdp", 2}} {
		dir := filepath.Join(ranks.Dir(t), fmt.Sprint(i))
		for _, resumes := range []bool{false, true} {
			ranks.Run(t, 2, func(t *testing.T) {
				require.NoError(t, setup{strategy: c.strategy}.try(t, func(r *rank) error {
					torch.Ones([]int{64, 1024}).MatMul(torch.Ones([]int{1024, 1024})).Free()
					idle := solo.ResidentMiB(t)
					model := nn.Defer(newTower)
					opt := optim.NewAdamW(nn.Parameters(model), 1e-4)
					r.ok(r.Prepare(r.ctx, model, opt))
					ckpt := r.Checkpoints(dir, checkpoint.State{"model": model, "opt": opt})
					r.resume(ckpt)
					require.Equal(t, resumes, r.Updates() > 0)
					for range 2 {
						_, err := gallop.TrainStep(r.ctx, r.Accelerator, opt, []*torch.Tensor{torch.Randn([]int{2, 1024})},
							func(x *torch.Tensor) *torch.Tensor { return model.Forward(x).Square().Mean() })
						r.ok(err)
					}
					training := solo.PeakMiB(t) - idle
					r.ok(ckpt.Save(r.ctx))
					r.resume(ckpt)
					r.ok(r.SaveModel(r.ctx, filepath.Join(dir, "model.safetensors"), model))
					peak := solo.PeakMiB(t) - idle
					t.Logf("%s, resumed %t: %d MiB to the end of training, %d in all", c.strategy, resumes, training, peak)
					assert.Less(t, float64(training), c.share*towerMiB+128)
					assert.Less(t, float64(peak), 1.15*float64(training))
					return nil
				}))
			})
		}
	}
}

func TestOnlyAFewUnitsAreWholeAtATime(t *testing.T) {
	ranks.Run(t, 2, func(t *testing.T) {
		for _, c := range []struct {
			setup
			mostMiB int64 // over the shards, after a forward pass: a unit, the next, and gloo's copy of that
			keeps   bool
		}{
			{sharded, 13, false}, {setup{strategy: "fsdp", precision: amp.BFloat16}, 7, false},
			{setup{strategy: "fsdp", config: fsdp.Config{KeepWeights: true}}, towerMiB + 5, true},
		} {
			require.NoError(t, c.try(t, func(r *rank) error {
				for range 3 { // a parameter goes first, and then its shard
					native.Collect()
				}
				before := torch.LiveBytes()
				model := nn.Defer(newTower)
				r.ok(r.Prepare(r.ctx, model))
				assert.Less(t, torch.LiveBytes()-before, int64(1<<20), "nothing is drawn until it is needed")
				for range 2 { // the second fetches ahead
					torch.Scope(func() {
						var loss *torch.Tensor
						r.Autocast(func() { loss = model.Forward(torch.Ones([]int{1, 1024})).Sum() })
						held := (torch.LiveBytes()-before)>>20 - towerMiB/2
						assert.LessOrEqual(t, held, c.mostMiB, c.setup)
						assert.Equal(t, c.keeps, held > towerMiB/2)
						r.ok(r.Backward(r.ctx, loss))
						before += int64(towerMiB/2<<20) * int64(1-r.Updates()) // the shards' gradients stay
						r.ok(r.Update())
					})
				}
				return nil
			}))
		}
	}, ranks.Env("GALLOP_BACKEND=gloo"))
}
