package ddp_test

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

func TestPrepare(t *testing.T) {
	runScenarios(t, 3, both, []scenario{
		{"models that differ", modelsThatDiffer},
		{"settings that differ", func(r *rank) {
			r.start(ddp.Config{FindUnused: r.Rank() == 1})
			require.ErrorContains(r, r.strategy.PrepareModel(r.Context(), newMLP()), "FindUnused:true")
		}},
		{"shared parameters", func(r *rank) {
			model := newMLP()
			r.start(ddp.Config{})
			r.prepare(model)
			require.Zero(r, r.exchanges(func() { require.NoError(r, r.strategy.PrepareModel(r.Context(), model)) }))
			require.ErrorContains(r, r.strategy.PrepareModel(r.Context(), model.Layers[2]), `parameter "weight" is also "2.weight" of model 1`)
		}},
		{"odd tensors", oddTensors},
		{"buffers follow rank 0", buffersFollow},
		{"a model that changes its dtype", func(r *rank) {
			model := newMLP()
			r.start(ddp.Config{})
			r.prepare(model)
			nn.To(model, torch.Float64)
			err := r.tryBackward(model.Forward(batch(r.Rank()).To(torch.Float64)).Sum())
			if r.sharded {
				require.ErrorContains(r, err, "was moved or converted after its optimizer was prepared")
				return
			}
			require.NoError(r, err)
			r.sameOnAllRanks([]torch.NamedTensor{{Tensor: nn.Parameters(model)[0].Tensor.Grad()}})
		}},
		{"a model outlives its strategy", func(r *rank) {
			model, alone := twins(func() *nn.Sequential { return nn.NewSequential(newMLP(), nn.NewBatchNorm(4)) })
			r.start(ddp.Config{})
			r.prepare(model)
			early := lossOf(model.Layers[0], r.Rank())
			require.NoError(r, r.strategy.Close())
			runtime.GC()
			require.Zero(r, r.exchanges(func() { early.Add(lossOf(model, r.Rank())).Backward() }))
			lossOf(alone.Layers[0], r.Rank()).Add(lossOf(alone, r.Rank())).Backward()
			oracle.Close(r, nn.Parameters(alone)[0].Tensor.Grad(), nn.Parameters(model)[0].Tensor.Grad(), 1e-6)
			require.ErrorContains(r, r.tryBackward(nil), "closed")
		}},
	})
}

func modelsThatDiffer(r *rank) {
	type net struct {
		A, B  *nn.Linear
		Count *torch.Tensor `nn:",buffer"`
	}
	r.start(ddp.Config{})
	for _, c := range []struct {
		change func(n *net) // on rank 2
		want   string
	}{
		{func(n *net) { n.B = nn.NewLinear(3, 2) }, `parameter "b.weight" is float32[3 2] on rank 0 but float32[2 3] on rank 2`},
		{func(n *net) { nn.To(n.B, torch.Float64) }, `parameter "b.weight" is float32[3 2] on rank 0 but float64[3 2] on rank 2`},
		{func(n *net) { n.A.Bias.SetRequiresGrad(false) }, `parameter "a.bias" is float32[3] on rank 0 but frozen float32[3] on rank 2`},
		{func(n *net) { n.A.Weight = nn.NewParameter(torch.Ones([]int{2, 3}).T()) }, `float32[3 2] with strides [1 3] on rank 2`},
		{func(n *net) { n.A.Bias = nil }, `rank 0 has parameter "a.bias" but rank 2 does not`},
		{func(n *net) { n.Count = torch.Zeros(nil) }, `rank 2 has buffer "count" but rank 0 does not`},
		{func(n *net) { n.A.Bias = n.A.Bias.Neg() }, `"a.bias" is computed from other tensors`},
	} {
		n := &net{A: nn.NewLinear(2, 3), B: nn.NewLinear(2, 3)}
		if r.Rank() == 2 {
			c.change(n)
		}
		require.ErrorContains(r, r.strategy.PrepareModel(r.Context(), n), c.want)
	}
	require.NoError(r, r.strategy.PrepareModel(r.Context(), newMLP()), "the group is still usable")
}

type odd struct {
	Scalar, Empty, Transposed, Double, Narrow, Complex, Frozen, Tied, TiedAgain *torch.Tensor

	Flags *torch.Tensor `nn:",buffer"`
	Wide  *torch.Tensor `nn:",buffer"`
}

func newOdd() *odd {
	p := nn.NewParameter
	m := &odd{
		Scalar: p(torch.Randn(nil)), Empty: p(torch.Zeros([]int{0, 3})), Transposed: p(torch.Randn([]int{5, 2}).T()),
		Double: p(torch.Randn([]int{7}, torch.Float64)), Narrow: p(torch.Randn([]int{5}, torch.BFloat16)),
		Complex: p(torch.Randn([]int{4}, torch.Complex64)), Frozen: torch.Randn([]int{3}), Tied: p(torch.Randn([]int{2})),
		Flags: torch.Randn([]int{3}).GtScalar(0), Wide: torch.Randn([]int{2, 3}, torch.Float64).T(),
	}
	m.TiedAgain = m.Tied
	return m
}

func (m *odd) loss(scale int) *torch.Tensor {
	loss := torch.Zeros(nil, torch.Float64)
	for _, p := range nn.Parameters(m) {
		loss = loss.Add(p.Tensor.Abs().To(torch.Float64).Square().Sum().MulScalar(scale))
	}
	return loss
}

func oddTensors(r *rank) {
	torch.ManualSeed(0)
	alone := newOdd()
	torch.ManualSeed(uint64(r.Rank()))
	model := newOdd()
	r.start(ddp.Config{})
	newSGD := func(m *odd) optim.Optimizer { return optim.NewSGD(nn.Parameters(m), 0.01, optim.Momentum(0.9)) }
	opt, aloneOpt := r.prepareWith(model, newSGD(model)), newSGD(alone)
	oracle.EqualDicts(r, nn.StateDict(alone), nn.StateDict(model))
	for range 2 {
		r.backward(model.loss(r.Rank() + 1))
		r.step(opt)
		r.stepAlone(aloneOpt, alone.loss(1), alone.loss(2), alone.loss(3))
	}
	r.sameOnAllRanks(nn.Parameters(model))
	for i, want := range nn.Parameters(alone) {
		tolerance := map[bool]float64{false: 1e-6, true: 1e-2}[want.Name == "narrow"]
		oracle.Close(r, want.Tensor, nn.Parameters(model)[i].Tensor, tolerance, want.Name)
	}
	want, err := aloneOpt.State()
	require.NoError(r, err)
	got := r.state(opt)
	if r.Rank() == 0 {
		oracle.CloseDicts(r, want.Tensors, got.Tensors, 2e-2)
	}
}

func buffersFollow(r *rank) {
	model, alone := twins(func() *nn.Sequential { return nn.NewSequential(newMLP(), nn.NewBatchNorm(4)) })
	r.start(ddp.Config{LocalBatchNorm: true})
	r.prepare(model)
	// The second graph has saved the buffers that the first pass overwrites.
	first, second := lossOf(model, 0, r.Rank()), lossOf(model, 1, r.Rank())
	require.Equal(r, 2, r.exchanges(func() { r.backward(first) }), "one for the gradients, one for all buffers")
	r.backward(second)
	lossOf(alone, 0, 0)
	lossOf(alone, 1, 0)
	oracle.EqualDicts(r, nn.StateDict(alone), nn.StateDict(model))
}

func TestMisuse(t *testing.T) {
	ctx := t.Context()
	g, err := dist.Init(ctx, dist.Config{})
	require.NoError(t, err)
	defer g.Close()
	started := ddp.NewShardedStrategy(ddp.Config{})
	require.NoError(t, started.Start(ctx, g))
	start := func(c ddp.Config) error { return ddp.NewStrategy(c).Start(ctx, g) }
	for want, err := range map[string]error{
		"BucketBytes is -1":          start(ddp.Config{BucketBytes: -1}),
		`"int8" is neither`:          start(ddp.Config{Compression: "int8"}),
		"FindUnused and StaticGraph": start(ddp.Config{FindUnused: true, StaticGraph: true}),
		"the group is nil":           ddp.NewStrategy(ddp.Config{}).Start(ctx, nil),
		"started already":            started.Start(ctx, g),
		"has not been started":       ddp.NewStrategy(ddp.Config{}).Backward(ctx, nil, true),
		"a pointer to a struct":      started.PrepareModel(ctx, map[string]int{}),
		"the optimizer is nil":       started.PrepareOptimizer(ctx, nil),
		"does not require grad":      started.Backward(ctx, torch.Zeros(nil), true),
	} {
		require.ErrorContains(t, err, want)
	}
}

func TestOneRankTrainsAsNoStrategyDoes(t *testing.T) {
	for sharded, name := range both {
		t.Run(name, func(t *testing.T) {
			g, err := dist.Init(t.Context(), dist.Config{})
			require.NoError(t, err)
			defer g.Close()
			r := &rank{T: t, Group: g, sharded: sharded}
			model, alone := twins(newHeads)
			r.start(ddp.Config{})
			opt, aloneOpt := r.prepare(model), newAdamW(alone)
			r.backward(append(model.window(0, 0), nil)...)
			r.step(opt)
			r.stepAlone(aloneOpt, alone.window(0, 0)...)
			r.matches(alone, aloneOpt, model, opt)
		})
	}
}
