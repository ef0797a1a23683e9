package ddp_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

func TestStrategies(t *testing.T) {
	runScenarios(t, 2, both, []scenario{
		{"streams of 3 and 5 batches", func(r *rank) { unevenStreams(r, ddp.Config{}, 1) }},
		{"uneven windows, small buckets", func(r *rank) { unevenStreams(r, ddp.Config{BucketBytes: 16}, 2) }},
		{"uneven windows, unused search", func(r *rank) { unevenStreams(r, ddp.Config{FindUnused: true}, 2) }},
		{"uneven windows, static graph", func(r *rank) { unevenStreams(r, ddp.Config{StaticGraph: true}, 2) }},
		{"heads with the search", headsWithSearch},
		{"static graph with an unused head", staticHeads},
		{"static graph with nested passes", nestedPasses},
		{"one reduction a window", oneReduction},
		{"two synchronised passes a step", twoSynchronisedPasses},
		{"a GAN", func(r *rank) { gan(r, false) }},
		{"a GAN that freezes its critic", func(r *rank) { gan(r, true) }},
		{"a model that only an earlier pass reached", earlierModel},
		{"a model that one rank skips", skippedModel},
		{"a thawed layer", thawed},
		{"activation checkpointing", checkpointed},
		{"compression", compression},
		{"sparse gradients", sparseGradients},
		{"nothing leaks", nothingLeaks},
	})
}

func unevenStreams(r *rank, config ddp.Config, window int) {
	lengths := []int{3, 5}
	model, alone := twins(newMLP)
	r.start(config)
	opt, aloneOpt := r.prepare(model), newAdamW(alone)
	windowOf := func(m nn.Layer, rank, first int) (losses []*torch.Tensor) {
		for i := first; i < min(first+window, lengths[rank]); i++ {
			losses = append(losses, lossOf(m, i, rank))
		}
		return losses
	}
	for first := 0; first < 5; first += window {
		mine := windowOf(model, r.Rank(), first)
		if len(mine) < window {
			mine = append(mine, nil)
		}
		r.backward(mine...)
		r.step(opt)
		r.stepAlone(aloneOpt, slices.Concat(windowOf(alone, 0, first), windowOf(alone, 1, first))...)
	}
	r.matches(alone, aloneOpt, model, opt)
}

type heads struct{ Trunk, A, B, C, D *nn.Linear }

func newHeads() *heads {
	layer := func() *nn.Linear { return nn.NewLinear(4, 4) }
	return &heads{layer(), layer(), layer(), layer(), layer()}
}

func (h *heads) loss(head *nn.Linear, numbers ...int) *torch.Tensor {
	return lossOf(nn.NewSequential(h.Trunk, head), numbers...)
}

// window uses head A, and then B, and on rank 1 also C.
func (h *heads) window(step, rank int) []*torch.Tensor {
	second := h.loss(h.B, step, rank, 1)
	if rank == 1 {
		second = second.Add(h.loss(h.C, step, rank, 2))
	}
	return []*torch.Tensor{h.loss(h.A, step, rank, 0), second}
}

func headsWithSearch(r *rank) {
	model, alone := twins(newHeads)
	d := model.D.Weight.Clone()
	r.start(ddp.Config{FindUnused: true, BucketBytes: 64})
	opt, aloneOpt := r.prepare(model), newAdamW(alone)
	for step := range 3 {
		r.backward(model.window(step, r.Rank())...)
		r.step(opt)
		r.stepAlone(aloneOpt, slices.Concat(alone.window(step, 0), alone.window(step, 1))...)
	}
	r.matches(alone, aloneOpt, model, opt)
	oracle.Equal(r, d, model.D.Weight)
}

func staticHeads(r *rank) {
	model, alone := twins(newHeads)
	r.start(ddp.Config{StaticGraph: true, BucketBytes: 64})
	opt, aloneOpt := r.prepare(model), newAdamW(alone)
	window := func(h *heads, step, rank int) []*torch.Tensor {
		head := []*nn.Linear{h.A, h.B}[rank]
		return []*torch.Tensor{h.loss(head, step, rank, 0), h.loss(head, step, rank, 1)}
	}
	var exchanges []int
	for step := range 3 {
		exchanges = append(exchanges, r.exchanges(func() { r.backward(window(model, step, r.Rank())...) }))
		r.step(opt)
		r.stepAlone(aloneOpt, slices.Concat(window(alone, step, 0), window(alone, step, 1))...)
	}
	r.matches(alone, aloneOpt, model, opt)
	require.Equal(r, []int{exchanges[1] + 1, exchanges[1], exchanges[1]}, exchanges, "only the first pass searches")
}

// nested runs a layer twice, each time differentiating it in a backward pass of its own.
func nested(layer nn.Layer) nn.Layer {
	f := torch.Function{
		Forward: func(ctx *torch.FunctionContext, in []*torch.Tensor) []*torch.Tensor {
			ctx.Save(in[0])
			return []*torch.Tensor{layer.Forward(in[0])}
		},
		Backward: func(ctx *torch.FunctionContext, grads []*torch.Tensor) []*torch.Tensor {
			x := ctx.Saved()[0].Detach().SetRequiresGrad(true)
			torch.EnableGrad(func() { layer.Forward(x).Backward(torch.OutputGrads(grads[0])) })
			return []*torch.Tensor{x.Grad()}
		},
	}
	return nn.Func(func(x *torch.Tensor) *torch.Tensor { return f.Apply(f.Apply(x)[0])[0] })
}

func nestedPasses(r *rank) {
	model, alone := twins(newHeads)
	r.start(ddp.Config{StaticGraph: true})
	opt, aloneOpt := r.prepare(model), newAdamW(alone)
	for step := range 3 {
		r.backward(lossOf(nn.NewSequential(model.Trunk, nested(model.A)), step, r.Rank()))
		r.step(opt)
		r.stepAlone(aloneOpt, r.lossesOf(nn.NewSequential(alone.Trunk, alone.A, alone.A), step)...)
	}
	r.matches(alone, aloneOpt, model, opt)
}

func oneReduction(r *rank) {
	model := newMLP()
	r.start(ddp.Config{})
	r.prepare(model)
	teacher := newMLP()
	for _, p := range nn.Parameters(teacher) {
		p.Tensor.SetRequiresGrad(false)
	}
	require.NoError(r, r.strategy.PrepareModel(r.Context(), teacher))
	require.Equal(r, 1, r.exchanges(func() {
		r.backward(lossOf(model, 0), lossOf(model, 1), lossOf(model, 2), lossOf(nn.NewSequential(teacher, model), 3))
	}))
}

func twoSynchronisedPasses(r *rank) {
	model, alone := twins(newMLP)
	r.start(ddp.Config{})
	opt, aloneOpt := r.prepare(model), newAdamW(alone)
	r.backward(lossOf(model, 0, r.Rank()))
	r.backward(lossOf(model, 1, r.Rank()))
	r.step(opt)
	r.stepAlone(aloneOpt, slices.Concat(r.lossesOf(alone, 0), r.lossesOf(alone, 1))...)
	r.matches(alone, aloneOpt, model, opt)
}

// gan trains two models of one size, whose buckets a header cannot tell apart. Rank 1 runs out of data.
func gan(r *rank, freeze bool) {
	artist, aloneArtist := twins(newMLP)
	critic, aloneCritic := twins(newMLP)
	r.start(ddp.Config{BucketBytes: 64})
	artistOpt, criticOpt := r.prepare(artist), r.prepare(critic)
	aloneArtistOpt, aloneCriticOpt := newAdamW(aloneArtist), newAdamW(aloneCritic)
	criticLoss := func(artist, critic nn.Layer, step, rank int) *torch.Tensor {
		fake := artist.Forward(batch(step, rank, 0)).Detach()
		return critic.Forward(fake).Softplus().Mean().Add(lossOf(critic, step, rank, 1))
	}
	artistLoss := func(artist, critic nn.Layer, step, rank int) *torch.Tensor {
		return lossOf(nn.NewSequential(artist, critic), step, rank, 2)
	}
	train := func(on bool) {
		for _, p := range nn.Parameters(critic) {
			p.Tensor.SetRequiresGrad(on || !freeze)
		}
	}
	for step := range 4 {
		withData := []int{0, 1}[:2-step/3]
		mine := func(loss func(artist, critic nn.Layer, step, rank int) *torch.Tensor) *torch.Tensor {
			if !slices.Contains(withData, r.Rank()) {
				return nil
			}
			return loss(artist, critic, step, r.Rank())
		}
		all := func(loss func(artist, critic nn.Layer, step, rank int) *torch.Tensor) (losses []*torch.Tensor) {
			for _, rank := range withData {
				losses = append(losses, loss(aloneArtist, aloneCritic, step, rank))
			}
			return losses
		}

		train(true)
		r.backward(mine(criticLoss))
		for _, p := range optim.Parameters(artistOpt) {
			require.Nil(r, p.Tensor.Grad(), "the critic's loss does not reach %s", p.Name)
		}
		r.step(criticOpt)
		r.stepAlone(aloneCriticOpt, all(criticLoss)...)

		train(false)
		r.backward(mine(artistLoss))
		r.step(artistOpt)
		r.zeroGrad(criticOpt)
		r.stepAlone(aloneArtistOpt, all(artistLoss)...)
		optim.ZeroGrad(aloneCriticOpt)
	}
	r.matches(aloneArtist, aloneArtistOpt, artist, artistOpt)
	r.matches(aloneCritic, aloneCriticOpt, critic, criticOpt)
}

// The ranks also reach the two models in opposite orders.
func earlierModel(r *rank) {
	a, aloneA := twins(newMLP)
	b, aloneB := twins(newMLP)
	r.start(ddp.Config{BucketBytes: 64})
	optA, optB, aloneOptA, aloneOptB := r.prepare(a), r.prepare(b), newAdamW(aloneA), newAdamW(aloneB)
	losses := []*torch.Tensor{lossOf(a, 0, r.Rank()), lossOf(b, 1, r.Rank())}
	r.backward(losses[r.Rank()], losses[1-r.Rank()])
	r.step(optA)
	r.step(optB)
	r.stepAlone(aloneOptA, r.lossesOf(aloneA, 0)...)
	r.stepAlone(aloneOptB, r.lossesOf(aloneB, 1)...)
	r.matches(aloneA, aloneOptA, a, optA)
	r.matches(aloneB, aloneOptB, b, optB)
}

func skippedModel(r *rank) {
	a, aloneA := twins(newMLP)
	b, aloneB := twins(newMLP)
	r.start(ddp.Config{FindUnused: true})
	optA, optB, aloneOptA, aloneOptB := r.prepare(a), r.prepare(b), newAdamW(aloneA), newAdamW(aloneB)
	r.backward(lossOf([]nn.Layer{a, b}[r.Rank()]))
	r.step(optA)
	r.step(optB)
	r.stepAlone(aloneOptA, lossOf(aloneA))
	r.stepAlone(aloneOptB, lossOf(aloneB))
	r.matches(aloneA, aloneOptA, a, optA)
	r.matches(aloneB, aloneOptB, b, optB)
}

func thawed(r *rank) {
	model, alone := twins(newMLP)
	train := func(at int, on bool) {
		nn.Parameters(model)[at].Tensor.SetRequiresGrad(on)
		nn.Parameters(alone)[at].Tensor.SetRequiresGrad(on)
	}
	train(0, false)
	r.start(ddp.Config{})
	opt, aloneOpt := r.prepare(model), newAdamW(alone)
	for step := range 4 {
		train(0, step >= 1)
		train(3, step != 2)
		r.backward(lossOf(model, step, r.Rank()))
		r.step(opt)
		r.stepAlone(aloneOpt, r.lossesOf(alone, step)...)
	}
	r.matches(alone, aloneOpt, model, opt)
}

func checkpointed(r *rank) {
	model, alone := twins(newMLP)
	r.start(ddp.Config{BucketBytes: 16})
	opt, aloneOpt := r.prepare(model), newAdamW(alone)
	block := nn.Func(func(x *torch.Tensor) *torch.Tensor { return torch.Checkpoint(model.Forward, x) })
	r.backward(lossOf(nn.NewSequential(block, block), 0, r.Rank()))
	r.step(opt)
	r.stepAlone(aloneOpt, r.lossesOf(nn.NewSequential(alone, alone), 0)...)
	r.matches(alone, aloneOpt, model, opt)
}

func compression(r *rank) {
	for _, c := range []struct {
		compression ddp.Compression
		dtype       torch.DType
	}{{ddp.CompressFloat16, torch.Float16}, {ddp.CompressBFloat16, torch.BFloat16}} {
		model := &struct{ W *torch.Tensor }{nn.NewParameter(torch.Zeros([]int{6, 4}))}
		r.start(ddp.Config{Compression: c.compression})
		opt := r.prepareWith(model, optim.NewSGD(nn.Parameters(model), 1))
		r.backward(model.W.Mul(batch(r.Rank())).Sum())
		r.step(opt)
		narrow := batch(0).To(c.dtype).DivScalar(2).Add(batch(1).To(c.dtype).DivScalar(2))
		oracle.Equal(r, narrow.To(torch.Float32).Neg(), model.W)
	}
}

// Rank 1 runs out of data, and one table is tied to a dense layer, which makes its gradient dense.
func sparseGradients(r *rank) {
	type tables struct{ Plain, Tied *nn.Embedding }
	model, alone := twins(func() *tables {
		return &tables{nn.NewEmbedding(9, 4, nn.WithSparse(true)), nn.NewEmbedding(9, 4, nn.WithSparse(true))}
	})
	loss := func(m *tables, step, rank int) *torch.Tensor {
		tokens := torch.FromSlice([]int{step, 4 + rank, 4})
		return m.Plain.Forward(tokens).Add(m.Tied.Forward(tokens)).MatMul(m.Tied.Weight.T()).Square().Mean()
	}
	r.start(ddp.Config{})
	opt, aloneOpt := r.prepareWith(model, optim.NewSGD(nn.Parameters(model), 0.01)), optim.NewSGD(nn.Parameters(alone), 0.01)
	r.backward(loss(model, 0, r.Rank()))
	r.step(opt)
	r.stepAlone(aloneOpt, loss(alone, 0, 0), loss(alone, 0, 1))
	r.backward([]*torch.Tensor{loss(model, 1, 0), nil}[r.Rank()])
	r.step(opt)
	r.stepAlone(aloneOpt, loss(alone, 1, 0))
	r.matches(alone, aloneOpt, model, opt)
}

func nothingLeaks(r *rank) {
	model := nn.NewSequential(newMLP(), nn.NewBatchNorm(4))
	r.start(ddp.Config{})
	opt := r.prepare(model)
	x := batch(r.Rank())
	train := func() (int, int64) {
		for range 20 {
			torch.Scope(func() {
				r.backward(model.Forward(x).Mul(x).Mean())
				r.step(opt)
			})
		}
		return torch.LiveTensors(), torch.LiveBytes()
	}
	tensors, bytes := train()
	laterTensors, laterBytes := train()
	require.LessOrEqual(r, laterTensors, tensors)
	require.LessOrEqual(r, laterBytes, bytes+1024, "gloo's threads may still hold one exchange")
}
