package fsdp_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

// meshes has every way to arrange so many ranks, under each strategy that can.
var meshes = map[int][]setup{
	1: {sharded},
	2: {
		sharded, {strategy: "fsdp", eager: true, recompute: true}, {strategy: "fsdp", config: fsdp.Config{KeepWeights: true, Offload: true}},
		{strategy: "fsdp", config: fsdp.Config{Units: []string{"", "blocks.1.up"}}}, {strategy: "fsdp", mesh: gallop.Mesh{Replicate: 2}},
		{strategy: "ddp", mesh: gallop.Mesh{Tensor: 2}, eager: true}, {strategy: "fsdp", mesh: gallop.Mesh{Tensor: 2}},
	},
	3: {sharded, {strategy: "ddp", mesh: gallop.Mesh{Tensor: 3}, recompute: true}},
	4: {
		sharded, {strategy: "fsdp", mesh: gallop.Mesh{Replicate: 2}}, {strategy: "fsdp", mesh: gallop.Mesh{Tensor: 2}, recompute: true},
		{strategy: "fsdp", mesh: gallop.Mesh{Replicate: 2, Tensor: 2}}, {strategy: "ddp", mesh: gallop.Mesh{Tensor: 4}},
		{strategy: "ddp", mesh: gallop.Mesh{Tensor: 2}}, {strategy: "sharded", mesh: gallop.Mesh{Tensor: 2}},
	},
}

// reference is what one PyTorch process gets. The test's own process asks, and leaves it in a file for the ranks.
type reference struct {
	weights       map[string]*torch.Tensor
	losses, norms []float64
}

func referenceOf(t *testing.T, dir string, updates int) func(*testing.T) reference {
	file := filepath.Join(dir, "reference.safetensors")
	if !ranks.InRank() {
		dict := inPyTorch(t, updates).Dict(`m.state_dict() | {"losses": torch.tensor(losses), "norms": torch.tensor(norms)}`)
		require.NoError(t, weights.Save(t.Context(), file, dict))
	}
	return func(t *testing.T) reference {
		dict, err := weights.Load(t.Context(), file)
		require.NoError(t, err)
		want := reference{dict, torch.ToSlice[float64](dict["losses"]), torch.ToSlice[float64](dict["norms"])}
		delete(dict, "losses")
		delete(dict, "norms")
		return want
	}
}

func requireTrainsLike(r *rank, want reference, dir string) {
	losses, norms := r.trainTo(len(want.losses))
	assert.InEpsilonSlice(r.T, want.losses, losses, 1e-5)
	assert.InEpsilonSlice(r.T, want.norms, norms, 1e-4)
	oracle.CloseDicts(r.T, want.weights, r.weights(dir), 1e-4)
	assert.Empty(r.T, r.log.String())
}

func TestEveryMeshTrainsAsOnePyTorchProcessDoes(t *testing.T) {
	dir := ranks.Dir(t)
	want := referenceOf(t, dir, 4)
	for size := 1; size <= 4; size++ {
		for _, backend := range []string{"auto", "gloo"} {
			ranks.Run(t, size, func(t *testing.T) {
				for _, s := range meshes[size] {
					t.Run(s.String(), func(t *testing.T) { s.run(t, func(r *rank) { requireTrainsLike(r, want(t), dir) }) })
				}
			}, ranks.Env("GALLOP_BACKEND="+backend))
		}
	}
}

// Two ranks add in one order, and without accumulation or clipping nothing else differs.
func TestItHasTheBitsOfDDPInEveryPrecision(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		for _, precision := range []amp.Precision{amp.Float32, amp.BFloat16, amp.Float16, amp.Float8} {
			var results []map[string]*torch.Tensor
			for _, s := range []setup{{strategy: "ddp", eager: true}, sharded, {strategy: "fsdp", recompute: true}} {
				s.precision = precision
				s.dropout = 0.1
				s.run(t, func(r *rank) {
					for range 3 {
						require.True(t, r.step([]*torch.Tensor{r.mine()}).Applied())
					}
					results = append(results, r.weights(dir))
				})
			}
			t.Log(precision)
			oracle.EqualDicts(t, results[0], results[1])
			oracle.EqualDicts(t, results[0], results[2])
		}
	}, ranks.Env("GALLOP_KERNELS=pytorch"))
}

func TestRanksMayHaveUnequalWindows(t *testing.T) {
	dir := ranks.Dir(t)
	want := referenceOf(t, dir, 4)
	// For each update, the batches of each rank. The last rank has none in the first.
	sizes := [][][]int{{{3, 2, 1}, {4}, {1, 1}, {}}, {{}, {}, {}, {12}}, {{3}, {3}, {3}, {3}}, {{1}, {0, 2}, {5, 0}, {1, 1, 2}}}
	for _, backend := range []string{"auto", "gloo"} {
		ranks.Run(t, 4, func(t *testing.T) {
			for _, s := range []setup{sharded, {strategy: "fsdp", mesh: gallop.Mesh{Replicate: 2}, recompute: true}} {
				s.run(t, func(r *rank) {
					for update, byRank := range sizes {
						var window []*torch.Tensor
						at := 0
						for rank, batches := range byRank {
							for _, size := range batches {
								if rank == r.Rank() {
									window = append(window, rowsOf(update).Narrow(0, at, size))
								}
								at += size
							}
						}
						assert.InEpsilon(t, want(t).norms[update], r.step(window, gallop.ClipNorm(0.5)).GradNorm.Item(), 1e-4)
					}
					assert.False(t, r.step(nil).Applied())
					_, err := gallop.TrainStep(r.ctx, r.Accelerator, r.opt, nil, r.model.loss)
					r.ok(err)
					oracle.CloseDicts(t, want(t).weights, r.weights(dir), 1e-4)
				})
			}
		}, ranks.Env("GALLOP_BACKEND="+backend))
	}
}

func TestEvaluation(t *testing.T) {
	ranks.Run(t, 3, func(t *testing.T) {
		var want float64
		setup{strategy: "ddp"}.run(t, func(r *rank) { want = r.model.loss(rowsOf(0)).Item() })
		sharded.run(t, func(r *rank) {
			evaluate := func() {
				torch.InferenceMode(func() { assert.InEpsilon(t, want, r.model.loss(rowsOf(0)).Item(), 1e-6) })
			}
			evaluate()
			r.ok(r.Join(r.ctx, func() error {
				for range 2 * r.Rank() {
					evaluate()
				}
				return nil
			}))
			r.ok(r.WithWholeModel(r.ctx, r.model, func() error {
				if r.Rank() == 1 {
					evaluate()
					assert.InEpsilon(t, want, nn.Clone(r.model).loss(rowsOf(0)).Item(), 1e-6)
				}
				return nil
			}))
			evaluate()
			r.trainTo(1)
		})
	}, ranks.Env("GALLOP_BACKEND=gloo"))
}

func TestRanksThatPartGetAnErrorThatNamesBothUnits(t *testing.T) {
	skipping := func(r *rank) error {
		loss := func(rows *torch.Tensor) *torch.Tensor { return r.model.lossThrough(rows, 0, 1+r.Rank()) }
		_, err := gallop.TrainStep(r.ctx, r.Accelerator, r.opt, []*torch.Tensor{r.mine()}, loss)
		return err
	}
	ranks.Run(t, 2, func(t *testing.T) {
		err := sharded.try(t, func(r *rank) error {
			r.prepare()
			return skipping(r)
		})
		for _, want := range []string{"for the weights of blocks.1", "for the weights of blocks.2", "inside acc.Join"} {
			assert.ErrorContains(t, err, want)
		}

		err = sharded.try(t, func(r *rank) error {
			r.prepare()
			return r.Join(r.ctx, func() error { return skipping(r) })
		})
		assert.ErrorContains(t, err, "one needs the weights of blocks.1, but another needs the weights of blocks.2")

		err = sharded.try(t, func(r *rank) error {
			r.prepare()
			if r.IsMain() {
				r.model.loss(r.mine())
			}
			return r.Barrier(r.ctx)
		})
		assert.ErrorContains(t, err, "work on one rank inside acc.WithWholeModel")
	})
}

func TestWritesReachTheShards(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 4, func(t *testing.T) {
		for _, mesh := range []gallop.Mesh{{Replicate: 2}, {Tensor: 2}} {
			setup{strategy: "fsdp", mesh: mesh}.run(t, func(r *rank) {
				want := r.weights(dir)
				before := r.model.loss(r.mine()).Item()

				nn.InitConstant(r.model.Blocks[1].Frozen.Weight, 0.25)
				nn.InitConstant(r.model.Gain, 2)
				assert.NotEqual(t, before, r.model.loss(r.mine()).Item())
				assert.InDelta(t, 0.25*width*width, r.weights(dir)["blocks.1.frozen.weight"].Sum().Item(), 1e-3)

				r.ok(r.WithWholeModel(r.ctx, r.model, func() error {
					if r.Axes().Data.Rank() == 0 {
						nn.InitConstant(r.model.Gain, 3)
					}
					return nil
				}))
				assert.InDelta(t, 3*width, r.model.Gain.Sum().Item(), 1e-4)

				r.ok(nn.LoadStateDict(r.model, want))
				assert.InDelta(t, before, r.model.loss(r.mine()).Item(), 0)
				oracle.EqualDicts(t, want, r.weights(dir))
			})
		}
	})
}

func TestLoadModelReadsEachRanksPart(t *testing.T) {
	dir := ranks.Dir(t)
	want := referenceOf(t, dir, 1)
	ranks.Run(t, 4, func(t *testing.T) {
		for _, name := range []string{"model.safetensors", "model.pt", "model.safetensors.index.json"} {
			file := filepath.Join(dir, fmt.Sprint(ranks.Rank()), name)
			var options []weights.Option
			if name == "model.safetensors.index.json" {
				options = append(options, weights.ShardSize(50_000))
			}
			require.NoError(t, weights.Save(t.Context(), file, want(t).weights, options...))
			setup{strategy: "fsdp", mesh: gallop.Mesh{Tensor: 2}}.run(t, func(r *rank) {
				r.ok(weights.LoadModel(r.ctx, file, r.model))
				oracle.EqualDicts(t, want(t).weights, r.weights(dir))
			})
		}
	})
}

func TestARunMayChangeAfterPrepare(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		var results []map[string]*torch.Tensor
		for _, strategy := range []string{"ddp", "fsdp"} {
			setup{strategy: strategy}.run(t, func(r *rank) {
				r.trainTo(1)
				nn.Unfreeze(r.model.Blocks[0].Frozen)
				nn.Freeze(r.model.Blocks[1])
				// Each rank's generator is now its own, and rank 0's weights must count.
				r.model.Blocks[2].Up = nn.Defer(func() *nn.Linear { return nn.NewLinear(width, 70) })
				r.ok(r.Prepare(r.ctx, r.model))
				r.opt.AddGroup(optim.Prefixed("new", nn.Parameters(r.model.Blocks[2].Up)), 0.02)
				r.trainTo(3)
				results = append(results, r.weights(dir))
			})
		}
		oracle.CloseDicts(t, results[0], results[1], 1e-4)
	})
}

func TestLayersThatReadTheirWeightsInOtherWays(t *testing.T) {
	type zoo struct {
		Conv    *nn.Conv
		Norm    *nn.BatchNorm
		GRU     *nn.GRU
		Sparse  *nn.Embedding
		Normed  *nn.Linear
		Custom  *torch.Tensor
		Scalar  *torch.Tensor
		Squares *torch.Tensor `nn:",buffer,nonpersistent"`
	}
	build := func() *zoo {
		m := &zoo{
			Conv: nn.NewConv1d(8, 48, 3), Norm: nn.NewBatchNorm(48), GRU: nn.NewGRU(48, 32, nn.WithBatchFirst(true)), Sparse: nn.NewEmbedding(50, 32, nn.WithSparse(true)),
			Normed: nn.NewLinear(32, 40), Custom: nn.NewParameter(torch.Randn([]int{40, 40})), Scalar: nn.NewParameter(torch.Ones(nil)),
			Squares: nn.NewBuffer(torch.Full([]int{40, 40}, 0.5).Square()),
		}
		nn.WeightNorm(&m.Normed.Weight, 0)
		return m
	}
	cube := torch.Function{
		Forward: func(ctx *torch.FunctionContext, in []*torch.Tensor) []*torch.Tensor {
			ctx.Save(in[0])
			return []*torch.Tensor{in[0].PowScalar(3)}
		},
		Backward: func(ctx *torch.FunctionContext, grads []*torch.Tensor) []*torch.Tensor {
			return []*torch.Tensor{grads[0].Mul(ctx.Saved()[0].Square()).MulScalar(3)}
		},
	}
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		var results []map[string]*torch.Tensor
		for _, strategy := range []string{"ddp", "fsdp"} {
			require.NoError(t, setup{strategy: strategy}.try(t, func(r *rank) error {
				m := nn.Defer(build)
				opt := optim.NewSGD(nn.Parameters(m), 0.01)
				r.ok(r.Prepare(r.ctx, m, opt))
				for range 3 {
					_, err := gallop.TrainStep(r.ctx, r.Accelerator, opt, []*torch.Tensor{torch.Randn([]int{4, 8, 6})}, func(x *torch.Tensor) *torch.Tensor {
						y, _ := m.GRU.Forward(m.Norm.Forward(m.Conv.Forward(x)).Transpose(1, 2), nil)
						y = m.Normed.Forward(y.Add(m.Sparse.Forward(torch.FromSlice([]int{r.Rank()}))))
						return y.MatMul(cube.Apply(m.Custom)[0].Mul(m.Squares)).Mul(m.Scalar).Tanh().Square().Mean()
					})
					r.ok(err)
				}
				file := filepath.Join(dir, strategy+".safetensors")
				r.ok(r.SaveModel(r.ctx, file, m))
				dict, err := weights.Load(r.ctx, file)
				results = append(results, dict)
				return err
			}))
		}
		oracle.CloseDicts(t, results[0], results[1], 1e-6)
	})
}

func TestRefusals(t *testing.T) {
	rule := optim.Rule{Name: "sign", Update: func(g *optim.Group, param, grad *torch.Tensor, _ []*torch.Tensor, _ int) {
		param.SubInPlace(grad.Sign().MulScalar(g.LR))
	}}
	type embedding struct{ *optim.Standard }
	for want, slip := range map[string]func(r *rank) error{
		"call acc.Backward(ctx, loss) in place of loss.Backward()": func(r *rank) error { r.model.loss(r.mine()).Backward(); return nil },
		"put the update inside acc.Join":                           func(r *rank) error { return r.Backward(r.ctx, nil) },
		"is in the ranks' shards":                                  func(r *rank) error { optim.ClipGradNorm(nn.Parameters(r.model), 1); return nil },
		"is only this rank's shard":                                func(r *rank) error { optim.ClipGradNorm(optim.Parameters(r.opt), 1); return nil },
		"set fsdp.Config.Elementwise":                              func(r *rank) error { return r.Prepare(r.ctx, optim.New(rule, nn.Parameters(r.model), 1)) },
		"cannot be fully sharded":                                  func(r *rank) error { return r.Prepare(r.ctx, &embedding{optim.NewSGD(nn.Parameters(r.model), 1)}) },
		"cannot be moved or converted":                             func(r *rank) error { nn.To(r.model, torch.Float64); return nil },
		"on every rank, call acc.SaveModel":                        func(r *rank) error { return weights.SaveModel(r.ctx, filepath.Join(t.TempDir(), "x"), r.model) },
		"each rank has its own part of it":                         func(r *rank) error { return r.SyncState(r.ctx, r.opt) },
		"the loss depends on no prepared model":                    func(r *rank) error { return r.Backward(r.ctx, nn.NewParameter(torch.Ones(nil)).Square()) },
		"cannot be trained inside acc.WithWholeModel": func(r *rank) error {
			return r.WithWholeModel(r.ctx, r.model, func() error { return r.Backward(r.ctx, r.model.loss(r.mine())) })
		},
		"modified by an inplace operation": func(r *rank) error {
			stale := r.model.loss(r.mine())
			r.trainTo(1)
			return r.Backward(r.ctx, stale)
		},
	} {
		assert.ErrorContains(t, sharded.try(t, func(r *rank) error { r.prepare(); return slip(r) }), want)
	}

	var model *net
	sharded.run(t, func(r *rank) { model = r.model })
	assert.ErrorContains(t, torch.Try(func() { model.Gain.Sum() }), "sharded by a run that has ended")

	for want, s := range map[string]setup{
		"does not fit the job's 1 ranks": {strategy: "fsdp", mesh: gallop.Mesh{Shard: 2}},
		"does not shard":                 {strategy: "ddp", mesh: gallop.Mesh{Shard: 2}},
		"negative size":                  {strategy: "ddp", mesh: gallop.Mesh{Tensor: -1}},
		`no module fits "layers.*"`:      {strategy: "fsdp", config: fsdp.Config{Units: []string{"layers.*"}}},
	} {
		assert.ErrorContains(t, s.try(t, func(r *rank) error { return r.Prepare(r.ctx, newNet(0)) }), want)
	}
}

func TestCopiesOfAShardThatDifferAreNoticed(t *testing.T) {
	ranks.Run(t, 4, func(t *testing.T) {
		err := setup{strategy: "fsdp", mesh: gallop.Mesh{Replicate: 2}}.try(t, func(r *rank) error {
			r.prepare()
			r.trainTo(1)
			if r.Rank() == 3 { // whose shard rank 0 does not have
				torch.NoGrad(func() { optim.Parameters(r.opt)[0].Tensor.AddScalarInPlace(1) })
			}
			r.trainTo(2)
			return r.Synchronize(r.ctx)
		})
		assert.ErrorContains(t, err, "on ranks 1 and 3")
	})
}
