package ddp_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

var backends = []struct {
	name string
	env  ranks.Option
}{
	{"shared memory", ranks.Env("GALLOP_BACKEND=auto")},
	{"gloo", ranks.Env("GALLOP_BACKEND=gloo")},
}

// scenario runs on every rank. It has a group of its own, which it may break.
type scenario struct {
	name string
	run  func(r *rank)
}

// rank is one rank's view of a scenario.
type rank struct {
	*testing.T
	*dist.Group
	world    *dist.Group // of the same ranks, and never broken
	sharded  bool
	strategy strategy
}

type strategy interface {
	Start(ctx context.Context, group *dist.Group) error
	PrepareModel(ctx context.Context, model any) error
	Backward(ctx context.Context, loss *torch.Tensor, sync bool) error
	Close() error
}

// Which strategies a list of scenarios is run with.
var (
	plainOnly   = map[bool]string{false: "ddp"}
	shardedOnly = map[bool]string{true: "sharded"}
	both        = map[bool]string{false: "ddp", true: "sharded"}
)

// runScenarios runs them all in one set of processes for each backend.
func runScenarios(t *testing.T, size int, strategies map[bool]string, scenarios []scenario) {
	for _, backend := range backends {
		t.Run(backend.name, func(t *testing.T) {
			ranks.Run(t, size, func(t *testing.T) {
				world := ranks.Group(t)
				for _, sharded := range []bool{false, true} {
					for _, s := range scenarios {
						if name, ok := strategies[sharded]; ok {
							t.Run(name+"/"+s.name, func(t *testing.T) { runScenario(t, world, sharded, s) })
						}
					}
				}
			}, backend.env)
		})
	}
}

func runScenario(t *testing.T, world *dist.Group, sharded bool, s scenario) {
	g, err := world.Subgroup(t.Context(), world.WorldRanks())
	require.NoError(t, err)
	defer func() {
		if t.Failed() {
			g.Close()
		}
		// A rank that left early would hide the error that the others are meant to get.
		require.NoError(t, world.Barrier(t.Context()))
		g.Close()
	}()
	torch.ManualSeed(0)
	s.run(&rank{T: t, Group: g, world: world, sharded: sharded})
}

func (r *rank) start(config ddp.Config) {
	r.strategy = ddp.NewStrategy(config)
	if r.sharded {
		r.strategy = ddp.NewShardedStrategy(config)
	}
	require.NoError(r, r.strategy.Start(r.Context(), r.Group))
	s := r.strategy
	r.Cleanup(func() { require.NoError(r, s.Close()) })
}

func (r *rank) shards() *ddp.ShardedStrategy { return r.strategy.(*ddp.ShardedStrategy) }

// prepare returns the model's optimizer, which is newAdamW's.
func (r *rank) prepare(model any) optim.Optimizer { return r.prepareWith(model, newAdamW(model)) }

func newAdamW(model any) optim.Optimizer { return optim.NewAdamW(nn.Parameters(model), 0.01) }

func (r *rank) prepareWith(model any, opt optim.Optimizer) optim.Optimizer {
	require.NoError(r, r.strategy.PrepareModel(r.Context(), model))
	if r.sharded {
		require.NoError(r, r.shards().PrepareOptimizer(r.Context(), opt))
	}
	return opt
}

// meet keeps a rank from breaking the group before the others get to the call that should fail.
func (r *rank) meet() {
	if r.world != nil {
		require.NoError(r, r.world.Barrier(r.Context()))
	}
}

// tryBackward makes a synchronised pass that may fail.
func (r *rank) tryBackward(loss *torch.Tensor) error {
	r.meet()
	return r.strategy.Backward(r.Context(), loss, true)
}

// backward makes a pass for each loss, and synchronises the last.
func (r *rank) backward(losses ...*torch.Tensor) {
	r.Helper()
	for i, loss := range losses {
		require.NoError(r, r.strategy.Backward(r.Context(), loss, i == len(losses)-1))
	}
}

func (r *rank) step(opt optim.Optimizer) {
	r.Helper()
	if r.sharded {
		require.NoError(r, r.shards().Step(r.Context(), opt, opt.Step))
	} else {
		opt.Step()
	}
	r.zeroGrad(opt)
}

func (r *rank) zeroGrad(opt optim.Optimizer) {
	if r.sharded {
		r.shards().ZeroGrad(opt)
	} else {
		optim.ZeroGrad(opt)
	}
}

// state is whole only on rank 0 if it is sharded.
func (r *rank) state(opt optim.Optimizer) torch.State {
	state, err := opt.State()
	if r.sharded {
		state, err = r.shards().ExtractState(r.Context(), opt)
	}
	require.NoError(r, err)
	return state
}

// matches compares a model and its optimizer with those of one process, and with rank 0's.
func (r *rank) matches(alone any, aloneOpt optim.Optimizer, model any, opt optim.Optimizer) {
	r.Helper()
	oracle.CloseDicts(r, nn.StateDict(alone), nn.StateDict(model), 1e-5)
	r.sameOnAllRanks(nn.Parameters(model))
	want, err := aloneOpt.State()
	require.NoError(r, err)
	got := r.state(opt)
	if r.Rank() == 0 || !r.sharded {
		oracle.CloseDicts(r, want.Tensors, got.Tensors, 1e-5)
		require.Equal(r, string(want.Values), string(got.Values))
	}
}

func (r *rank) sameOnAllRanks(tensors []torch.NamedTensor) {
	r.Helper()
	for _, t := range tensors {
		all, err := r.AllGather(r.Context(), t.Tensor.Detach())
		require.NoError(r, err)
		oracle.Equal(r, all[0], t.Tensor, t.Name)
	}
}

var groupStatus = native.NewFunc("dist.status")

// exchanges counts the collectives that f makes.
func (r *rank) exchanges(f func()) int {
	before := groupStatus.Call((*comm.Group)(r.Group).Object()).Int(2)
	f()
	return groupStatus.Call((*comm.Group)(r.Group).Object()).Int(2) - before
}

// stepAlone makes the update of a job whose ranks had these losses between them.
func (r *rank) stepAlone(opt optim.Optimizer, losses ...*torch.Tensor) {
	for _, loss := range losses {
		loss.DivScalar(r.Size()).Backward()
	}
	opt.Step()
	optim.ZeroGrad(opt)
}

// twins returns two equal models.
func twins[M any](build func() M) (M, M) {
	torch.ManualSeed(1)
	first := build()
	torch.ManualSeed(1)
	return first, build()
}

// batch returns the same rows for the same numbers, such as a step and a rank.
func batch(numbers ...int) *torch.Tensor {
	seed := 1
	for _, n := range numbers {
		seed = seed*100 + n
	}
	return torch.Randn([]int{6, 4}, torch.NewGenerator(torch.CPU, uint64(seed)))
}

func newMLP() *nn.Sequential {
	return nn.NewSequential(nn.NewLinear(4, 7), nn.Func(func(x *torch.Tensor) *torch.Tensor { return x.Tanh() }), nn.NewLinear(7, 4))
}

func lossOf(layer nn.Layer, numbers ...int) *torch.Tensor {
	return layer.Forward(batch(numbers...)).Square().Mean()
}

// lossesOf returns what each rank's lossOf(layer, step, rank) is.
func (r *rank) lossesOf(layer nn.Layer, step int) []*torch.Tensor {
	var losses []*torch.Tensor
	for rank := range r.Size() {
		losses = append(losses, lossOf(layer, step, rank))
	}
	return losses
}
