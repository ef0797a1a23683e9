package fsdp_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// The CPU's results are PyTorch's, by the other tests. On the simulator, a missing wait gives wrong ones.
func TestGPUEveryMeshTrainsAsTheCPUDoes(t *testing.T) {
	for _, size := range []int{1, 2, 4} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			gpu.Need(t, size)
			dir := ranks.Dir(t)
			ranks.Run(t, size, func(t *testing.T) {
				var want reference
				setup{strategy: "ddp"}.run(t, func(r *rank) {
					want.losses, want.norms = r.trainTo(3)
					want.weights = r.weights(dir)
				})
				for _, s := range append(meshes[size], setup{strategy: "fsdp", config: fsdp.Config{Offload: true}}) {
					s.onGPU = true
					t.Run(s.String(), func(t *testing.T) {
						s.run(t, func(r *rank) {
							requireTrainsLike(r, want, dir)
							assert.Equal(t, s.config.Offload, optim.Parameters(r.opt)[0].Tensor.Device() == torch.CPU)
							assert.True(t, size == 1 || strings.Contains(r.Group().Transport(), "nccl"))
							assert.Equal(t, "cuda", r.model.Gain.Device().Type())
						})
					})
				}
			})
		})
	}
}

func TestGPUResumeIsExactInEveryPrecision(t *testing.T) {
	for _, size := range []int{1, 2} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			gpu.Need(t, size)
			dir := ranks.Dir(t)
			ranks.Run(t, size, func(t *testing.T) {
				for i, s := range []setup{
					{precision: amp.BFloat16, recompute: true}, {precision: amp.Float16}, {precision: amp.Float16, config: fsdp.Config{Offload: true}},
					{precision: amp.BFloat16, mesh: gallop.Mesh{Tensor: size}},
				} {
					s.strategy = "fsdp"
					s.onGPU = true
					requireExactResume(t, s, dir, filepath.Join(dir, fmt.Sprint(i)), checkpoint.InBackground())
				}
			})
		})
	}
}

func TestGPURanksMayHaveUnequalWindows(t *testing.T) {
	gpu.Need(t, 2)
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		var results []map[string]*torch.Tensor
		for _, strategy := range []string{"ddp", "fsdp"} {
			setup{strategy: strategy, onGPU: true}.run(t, func(r *rank) {
				for update := range 4 {
					r.step(r.mine().Chunk(3, 0)[:(update+2*r.Rank())%4])
				}
				results = append(results, r.weights(dir))
			})
		}
		oracle.CloseDicts(t, results[0], results[1], 1e-4)
	})
}

func TestGPURanksThatPartGetAnError(t *testing.T) {
	gpu.Need(t, 2)
	ranks.Run(t, 2, func(t *testing.T) {
		err := setup{strategy: "fsdp", onGPU: true}.try(t, func(r *rank) error {
			r.prepare()
			loss := func(rows *torch.Tensor) *torch.Tensor { return r.model.lossThrough(rows, 0, 1+r.Rank()) }
			_, err := gallop.TrainStep(r.ctx, r.Accelerator, r.opt, []*torch.Tensor{r.mine()}, loss)
			return err
		})
		assert.ErrorContains(t, err, "for the weights of blocks.1")
		assert.ErrorContains(t, err, "for the weights of blocks.2")
	})
}

func TestSimulatedStepsDoNotWaitForTheGPU(t *testing.T) {
	gpu.NeedSimulated(t, 4)
	ranks.Run(t, 4, func(t *testing.T) {
		for _, mesh := range []gallop.Mesh{{}, {Replicate: 2}, {Tensor: 2}} {
			setup{strategy: "fsdp", mesh: mesh, precision: amp.BFloat16, dropout: 0.1, onGPU: true}.run(t, func(r *rank) {
				window := r.mine().Chunk(2, 0)
				r.step(window, gallop.ClipNorm(1))
				gpu.RequireNoHostWait(t, func() {
					for range 4 {
						r.step(window, gallop.ClipNorm(1))
					}
				})
			})
		}
	})
}

func TestSimulatedAModelTrainsSavesAndResumesOnGPUsThatCannotHoldIt(t *testing.T) {
	gpu.NeedSimulated(t, 4)
	dir := ranks.Dir(t)
	ranks.Run(t, 4, func(t *testing.T) {
		for i, c := range []struct {
			config   fsdp.Config
			limitMiB int // DDP would need four times the weights
		}{{fsdp.Config{}, towerMiB + 32}, {fsdp.Config{Offload: true}, 32}} {
			for leg := range 2 {
				for range 3 { // a parameter goes first, and then its shard
					native.Collect()
				}
				gpu.LimitMemory(t, c.limitMiB<<20)
				require.NoError(t, setup{strategy: "fsdp", config: c.config, onGPU: true}.try(t, func(r *rank) error {
					model := nn.Defer(newTower)
					opt := optim.NewAdamW(nn.Parameters(model), 1e-4)
					r.ok(r.Prepare(r.ctx, model, opt))
					ckpt := r.Checkpoints(filepath.Join(dir, fmt.Sprint(i)), checkpoint.State{"model": model, "opt": opt})
					r.resume(ckpt)
					require.Equal(t, 2*leg, r.Updates())
					for range 2 {
						_, err := gallop.TrainStep(r.ctx, r.Accelerator, opt, []*torch.Tensor{torch.Ones([]int{2, 1024}, r.Device())},
							func(x *torch.Tensor) *torch.Tensor { return model.Forward(x).Square().Mean() })
						r.ok(err)
					}
					r.ok(ckpt.Save(r.ctx))
					return r.SaveModel(r.ctx, filepath.Join(dir, "model.safetensors"), model)
				}))
			}
		}
	})
}
