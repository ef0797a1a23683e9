package ddp_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// onGPUs runs body on ranks that take turns at so many GPUs.
func onGPUs(t *testing.T, size, gpus int, config dist.Config, body func(r *rank)) {
	t.Helper()
	gpu.Need(t, gpus)
	ranks.Run(t, size, func(t *testing.T) {
		config.Device = torch.CUDA(ranks.Rank() % gpus)
		g, err := dist.Init(t.Context(), config)
		require.NoError(t, err)
		defer g.Close()
		require.NoError(t, cuda.WithDevice(config.Device, func() { body(&rank{T: t, Group: g}) }))
	})
}

// finish ends a body whose group should be unharmed.
func (r *rank) finish() {
	require.NoError(r, r.Synchronize(r.Context()))
	require.NoError(r, r.Barrier(r.Context()))
}

// placed returns a model on the rank's GPU that takes its input from the CPU, without a wait.
func (r *rank) placed(layers ...nn.Layer) *nn.Sequential {
	move := nn.Func(func(x *torch.Tensor) *torch.Tensor {
		return x.PinMemory().To(r.Device(), torch.Arg("non_blocking", true))
	})
	model := nn.NewSequential(append([]nn.Layer{move}, layers...)...)
	nn.To(model, r.Device())
	return model
}

func TestGPUTraining(t *testing.T) {
	for name, c := range map[string]struct {
		backend dist.Backend
		gpus    int
	}{"one GPU on gloo": {dist.Gloo, 1}, "two on NCCL": {dist.Auto, 2}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			onGPUs(t, 2, c.gpus, dist.Config{Backend: c.backend}, func(r *rank) {
				trainOnDevice(r)
				normalizeOnDevice(r)
				r.finish()
			})
		})
	}
}

func trainOnDevice(r *rank) {
	for _, r.sharded = range []bool{true, false} {
		model, alone := twins(func() *nn.Sequential { return r.placed(newMLP()) })
		r.start(ddp.Config{BucketBytes: 64})
		opt, aloneOpt := r.prepare(model), newAdamW(alone)
		r.trainBoth(0, alone, aloneOpt, model, opt)
		r.backward([]*torch.Tensor{lossOf(model), nil}[r.Rank()])
		r.step(opt)
		r.stepAlone(aloneOpt, lossOf(alone))
		r.trainBoth(1, alone, aloneOpt, model, opt)
	}

	table, alone := twins(func() *nn.Sequential { return r.placed(nn.NewEmbedding(5, 3, nn.WithSparse(true))) })
	r.start(ddp.Config{})
	require.NoError(r, r.strategy.PrepareModel(r.Context(), table))
	r.backward(table.Forward(torch.FromSlice([]int64{int64(r.Rank()), 4})).Sum())
	alone.Forward(torch.FromSlice([]int64{0, 4, 1, 4})).Sum().DivScalar(2).Backward()
	oracle.Equal(r, nn.Parameters(alone)[0].Tensor.Grad().ToDense(), nn.Parameters(table)[0].Tensor.Grad().ToDense())
}

func normalizeOnDevice(r *rank) {
	x := torch.Randn([]int{8, 3, 5, 5}, torch.NewGenerator(torch.CPU, 5)).To(r.Device())
	for _, rowsOfRank0 := range []int{3, 8, 0} {
		compareBatchNorm(r, x, rowsOfRank0, 1e-4)
	}
	compareBatchNorm(r, x.To(torch.ChannelsLast), 3, 1e-4, nn.WithAffine(false))
	layer, _ := compareBatchNorm(r, x.To(torch.Float16), 3, 2e-3)
	before := layer.RunningVar.Clone()
	layer.Forward(x.Narrow(0, 0, 0))
	oracle.Equal(r, before, layer.RunningVar, "after a batch that is empty on every rank")
}

// This is as much of the path over NCCL as one GPU can run.
func TestGPUOneRankReducesOverNCCL(t *testing.T) {
	onGPUs(t, 1, 1, dist.Config{Backend: dist.NCCL}, func(r *rank) {
		for _, r.sharded = range []bool{false, true} {
			for _, compression := range []ddp.Compression{ddp.NoCompression, ddp.CompressBFloat16} {
				model, alone := twins(func() *nn.Sequential { return r.placed(newNormalised()) })
				r.start(ddp.Config{BucketBytes: 64, Compression: compression})
				ddp.ReduceAlone(r.strategy)
				sgd := func(m any) optim.Optimizer { return optim.NewSGD(nn.Parameters(m), 0.1) }
				opt, aloneOpt := r.prepareWith(model, sgd(model)), sgd(alone)
				for step := range 3 {
					require.Greater(r, r.exchanges(func() { r.backward(lossOf(model, step)) }), 3)
					r.step(opt)
					r.stepAlone(aloneOpt, lossOf(alone, step))
				}
				oracle.CloseDicts(r, nn.StateDict(alone), nn.StateDict(model), map[bool]float64{true: 1e-5, false: 1e-2}[compression == ddp.NoCompression])
			}
		}
		r.finish()
	})
}

// headers counts how often f makes this rank's host wait for the others'.
func (r *rank) headers(f func()) int {
	before := groupStatus.Call((*comm.Group)(r.Group).Object()).Int(8)
	f()
	return groupStatus.Call((*comm.Group)(r.Group).Object()).Int(8) - before
}

func (r *rank) deep(blocks int) *nn.Sequential {
	var layers []nn.Layer
	for range blocks {
		layers = append(layers, newNormalised())
	}
	return r.placed(layers...)
}

func TestGPUHostsMeetOnceAnUpdateHoweverManyBucketsThereAre(t *testing.T) {
	for _, c := range []struct {
		config dist.Config
		want   int
	}{{dist.Config{}, 1}, {dist.Config{Backend: dist.NCCL}, 1}, {dist.Config{NoChecks: true}, 0}} {
		onGPUs(t, 2, 2, c.config, func(r *rank) {
			for _, r.sharded = range []bool{false, true} {
				for _, blocks := range []int{1, 20} {
					model := r.deep(blocks)
					r.start(ddp.Config{BucketBytes: 64})
					opt := r.prepare(model)
					var headers int
					calls := r.exchanges(func() {
						headers = r.headers(func() {
							r.backward(lossOf(model, r.Rank()))
							r.step(opt)
						})
					})
					r.Logf("sharded %t: %d calls, %d exchanges of headers", r.sharded, calls, headers)
					assert.GreaterOrEqual(r, calls, 4*blocks)
					assert.Equal(r, c.want, headers)
					r.sameOnAllRanks(nn.Parameters(model))
				}
			}
			r.finish()
		})
	}
}

func TestSimulatedSyncBatchNormDoesNotWaitForTheGPU(t *testing.T) {
	gpu.NeedSimulated(t, 2)
	onGPUs(t, 2, 2, dist.Config{}, func(r *rank) {
		model := r.deep(2)
		r.start(ddp.Config{})
		r.prepare(model)
		gpu.RequireNoHostWait(r.T, func() { r.backward(lossOf(model, r.Rank())) })
		r.finish()
	})
}

// The mismatched calls have reached NCCL by the time that they are compared.
func TestGPUMismatchInAnUpdateIsNamed(t *testing.T) {
	const (
		bucket     = `AllReduce\(float32\[\d+\] on cuda, sum\) for gradients of bucket 1`
		statistics = `AllGatherInto\(float32\[\d( 4)?\] on cuda\) for SyncBatchNorm (statistics|gradients)`
	)
	for name, c := range map[string]struct {
		rank1 func(r *rank, model nn.Layer) error // while rank 0 makes one pass
		want  string
	}{
		"a skipped pass": {
			func(r *rank, _ nn.Layer) error { return r.Barrier(r.Context()) },
			fmt.Sprintf(`rank 0 called %s but rank 1 called Barrier\(\)`, statistics),
		},
		"no batch": {
			func(r *rank, _ nn.Layer) error { return r.tryBackward(nil) },
			fmt.Sprintf("rank 0 called %s but rank 1 called %s.*equal windows", statistics, bucket),
		},
		"a call of the program's own that looks the same": {
			func(r *rank, _ nn.Layer) error {
				return r.AllGatherInto(r.Context(), torch.Empty([]int{2, 9}, r.Device()), torch.Ones([]int{9}, r.Device()))
			},
			fmt.Sprintf(`rank 0 called %s but rank 1 called AllGatherInto\(float32\[9\] on cuda\) for the program's own use(;|$)`, statistics),
		},
		"a host that waits for its stuck GPU": {
			func(r *rank, model nn.Layer) error {
				lossOf(model)
				lossOf(model).Item()
				return r.Barrier(r.Context())
			},
			fmt.Sprintf("rank 0 called %s but rank 1 called %[1]s", statistics),
		},
	} {
		for _, backend := range []dist.Backend{dist.Auto, dist.NCCL} {
			t.Run(fmt.Sprint(name, " on ", backend), func(t *testing.T) {
				t.Parallel()
				onGPUs(t, 2, 2, dist.Config{Backend: backend, Timeout: 20 * time.Second}, func(r *rank) {
					model := r.deep(1)
					r.start(ddp.Config{})
					r.prepare(model)
					var err error
					if r.Rank() == 0 {
						err = r.tryBackward(lossOf(model))
					} else {
						err = c.rank1(r, model)
					}
					require.ErrorIs(r, err, dist.ErrMismatch)
					assert.Regexp(r, c.want, err.Error())
					assert.NoError(r, cuda.Synchronize(r.Device()), "the GPU is free again")
				})
			})
		}
	}
}
