package fsdp_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/weights"
)

type leg struct {
	size int
	setup
}

// Each leg resumes the last, and makes two updates. The average that it should have is worked out from the whole
// weights that it exports after each.
func requireAverageFollows(t *testing.T, legs ...leg) {
	const decay = 0.75
	dir := ranks.Dir(t)
	wantFile, gotFile := filepath.Join(dir, "want.safetensors"), filepath.Join(dir, "average.safetensors")
	for i, leg := range legs {
		ranks.Run(t, leg.size, func(t *testing.T) {
			leg.run(t, func(r *rank) {
				average := nn.NewMovingAverage(r.model)
				want := r.weights(dir)
				ckpt := r.Checkpoints(filepath.Join(dir, "run"), checkpoint.State{"model": r.model, "opt": r.opt, "average": average})
				r.resume(ckpt)
				if i > 0 {
					var err error
					want, err = weights.Load(r.ctx, wantFile)
					r.ok(err)
				}
				for range 2 {
					r.trainTo(r.Updates() + 1)
					average.Update(decay)
					for key, weight := range r.weights(dir) {
						want[key] = want[key].MulScalar(decay).Add(weight.MulScalar(1 - decay))
					}
				}
				r.ok(r.SaveModel(r.ctx, gotFile, average))
				got, err := weights.Load(r.ctx, gotFile)
				r.ok(err)
				oracle.CloseDicts(t, want, got, 1e-6)

				whole := newNet(0)
				r.ok(nn.LoadStateDict(whole, want))
				score := func(m *net, device torch.Device) (loss float64) {
					torch.NoGrad(func() { loss = m.loss(rowsOf(0).To(device)).Item() })
					return loss
				}
				own, ownScore := r.weights(dir), score(r.model, r.Device())
				average.Use(func() {
					assert.InEpsilon(t, score(whole, torch.CPU), score(r.model, r.Device()), 1e-5)
					oracle.EqualDicts(t, got, r.weights(dir))
					assert.ErrorContains(t, ckpt.Save(r.ctx), "inside MovingAverage.Use")
				})
				assert.Equal(t, ownScore, score(r.model, r.Device()))
				oracle.EqualDicts(t, own, r.weights(dir))

				r.ok(ckpt.Save(r.ctx))
				if r.IsMain() {
					r.ok(weights.Save(r.ctx, wantFile, want))
				}
				r.trainTo(r.Updates() + 2) // training goes on after Use
			})
		})
	}
}

func TestSlowAMovingAverageResumesOnAnyMeshAndStrategy(t *testing.T) {
	requireAverageFollows(t,
		leg{2, sharded}, leg{3, setup{strategy: "sharded"}}, leg{4, setup{strategy: "fsdp", mesh: gallop.Mesh{Tensor: 2}}}, leg{1, setup{strategy: "ddp"}},
		leg{2, setup{strategy: "ddp", mesh: gallop.Mesh{Tensor: 2}}}, leg{4, setup{strategy: "fsdp", mesh: gallop.Mesh{Replicate: 2}}}, leg{2, setup{strategy: "ddp"}})
}

func TestGPUAMovingAverageResumes(t *testing.T) {
	gpu.Need(t, 1)
	size := min(2, cuda.DeviceCount())
	requireAverageFollows(t, leg{size, setup{strategy: "fsdp", onGPU: true}}, leg{size, setup{strategy: "sharded", onGPU: true}},
		leg{size, setup{strategy: "fsdp", config: fsdp.Config{Offload: true}, onGPU: true}})
}

func TestMistakesWithAMovingAverageAreNamed(t *testing.T) {
	ranks.Run(t, 2, func(t *testing.T) {
		sharded.run(t, func(r *rank) {
			late := newNet(0)
			early := nn.NewMovingAverage(late)
			r.ok(r.Prepare(r.ctx, late))
			assert.ErrorContains(t, torch.Try(func() { early.Update(0.5) }), "call NewMovingAverage after Prepare")
		})
		sharded.run(t, func(r *rank) {
			average := nn.NewMovingAverage(r.model)
			assert.ErrorContains(t, torch.Try(func() { average.Tensors[0].Tensor.Sum() }), "is sharded")
			err := r.WithWholeModel(r.ctx, r.model, func() error {
				average.Use(func() {})
				return nil
			})
			assert.ErrorContains(t, err, "call that inside Use")
			average.Use(func() {
				_, err := gallop.TrainStep(r.ctx, r.Accelerator, r.opt, []*torch.Tensor{r.mine()}, r.model.loss)
				require.ErrorContains(t, err, "would be undone")
			})
		})
	})
}
