package ddp

import (
	"context"
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/optim"
)

var (
	gatherParameters = native.NewFunc("ddp.gather_parameters")
	keepOnly         = native.NewFunc("ddp.keep_only")
	clearGrads       = native.NewFunc("autograd.clear_grads")
)

// ShardedStrategy divides the averaged gradients and the optimizers' state among the ranks, as ZeRO
// stage 2 does. Each rank updates its shard of the parameters and sends it to the others, so every
// rank still has the whole model. It implements gallop.Strategy.
//
// The optimizers of package optim get equal shards. Any other, which might look at a parameter as a
// whole, gets whole parameters; it must not combine values from different ones.
type ShardedStrategy struct {
	engine     engine
	optimizers []*shardedOptimizer
	stepping   bool // inside Step
	tensorRank int  // in the run's mesh
	tensorSize int
}

// shardedOptimizer is an optimizer whose groups hold this rank's shards.
type shardedOptimizer struct {
	optim.Optimizer
	groups        []*optim.Group
	params        []*shardedParam
	synchronizers []*native.Object // one for each model that it trains, each time that it is prepared
	elementwise   bool
	guards        []func() // each removes one
	replaced      bool     // a later optimizer has taken some of its parameters
}

// shardedParam is one parameter of an optimizer, and this rank's shard of it.
//
// The shim lays a bucket's parameters end to end in a flat buffer, and gives each rank an equal chunk
// of that. So a shard is a run of a parameter's elements, which may be all of them or none. It is a
// leaf on the parameter's own memory: stepping it updates the model, and costs no copy.
type shardedParam struct {
	torch.NamedTensor // the whole, under the optimizer's name for it
	identity          uintptr
	group             int
	shard             *torch.Tensor // nil if other ranks have all of it
	flat              bool          // shards have one dimension; otherwise one rank has it in its own shape
	offset            int           // of the shard's first element
}

// NewShardedStrategy returns a strategy, which serves one run at a time. It may be started again after
// Close, as it is when a rank has been replaced.
func NewShardedStrategy(config Config) *ShardedStrategy {
	return &ShardedStrategy{engine: engine{config: config}}
}

// UseAxes takes the run's mesh, which must have no replicas.
func (s *ShardedStrategy) UseAxes(axes *dist.Axes) error {
	if axes.Replicate.Size() > 1 {
		return fmt.Errorf("ddp: the sharded strategy divides its state among all ranks, but the mesh is %v: use fsdp.NewStrategy", axes.Mesh())
	}
	s.tensorRank = axes.Tensor.Rank()
	s.tensorSize = axes.Tensor.Size()
	return nil
}

// Start is [Strategy.Start].
func (s *ShardedStrategy) Start(_ context.Context, group *dist.Group) error {
	return s.engine.start(group)
}

// PrepareModel is [Strategy.PrepareModel].
func (s *ShardedStrategy) PrepareModel(ctx context.Context, model any) error {
	return s.engine.do("PrepareModel", func() error {
		p, err := s.engine.prepare(ctx, model, "sharded")
		if p == nil {
			return err
		}
		// An optimizer keeps the shards of a layer that has been replaced, but they get no gradients.
		for _, synchronizer := range s.engine.synchronizersOf(p) {
			keepOnly.Call(synchronizer, tensorsOf(p.params))
		}
		return nil
	})
}

// find goes by the first group, so that a wrapper around a prepared optimizer counts as that one.
func (s *ShardedStrategy) find(opt optim.Optimizer) *shardedOptimizer {
	if opt == nil {
		return nil
	}
	groups := opt.Groups()
	for _, o := range s.optimizers {
		if len(groups) > 0 && groups[0] == o.groups[0] {
			return o
		}
	}
	return nil
}

// lookUp is find for an optimizer that must have been prepared since it last gained parameters.
func (s *ShardedStrategy) lookUp(opt optim.Optimizer) (*shardedOptimizer, error) {
	o := s.find(opt)
	if o == nil {
		return nil, errors.New("this optimizer has not been prepared")
	}
	surplus := 0
	for _, g := range opt.Groups() {
		surplus += len(g.Params)
	}
	for _, p := range o.params {
		if p.shard != nil {
			surplus--
		}
	}
	if surplus != 0 {
		return nil, errors.New("the optimizer's parameters have changed since it was prepared; prepare it again")
	}
	return o, nil
}

// Backward is [Strategy.Backward], except that a synchronised pass moves the gradients: the models'
// parameters are left with none, and the shards in the optimizers' groups get theirs, averaged.
// Parameters that are in no prepared optimizer keep their local gradients.
func (s *ShardedStrategy) Backward(ctx context.Context, loss *torch.Tensor, sync bool) error {
	e := &s.engine
	return e.do("Backward", func() error {
		if sync && len(e.models) > 0 && len(s.optimizers) == 0 {
			return errors.New("no optimizer has been prepared, so there is nothing to divide the gradients by")
		}
		return e.backward(ctx, loss, sync)
	})
}

// ShardsGradients reports whether it takes other ranks to tell the gradient's norm, or whether it is
// finite. That is so in any group of several.
func (s *ShardedStrategy) ShardsGradients() bool {
	return s.engine.group == nil || s.engine.group.Size() > 1
}

// Step calls update, which steps opt or decides not to, and then gives every rank the shards that
// the others hold. Every rank must call it.
func (s *ShardedStrategy) Step(ctx context.Context, opt optim.Optimizer, update func()) error {
	e := &s.engine
	var o *shardedOptimizer
	if err := e.do("Step", func() (err error) {
		if !e.alone() {
			o, err = s.lookUp(opt)
		}
		if o != nil && o.replaced {
			return errors.New("a later optimizer has taken over this one's parameters, and sharding needs each in one place; step that one, or prepare a new one")
		}
		return err
	}); err != nil {
		return err
	}
	if o == nil {
		update()
		return nil
	}
	s.stepping = true
	defer func() { s.stepping = false }()
	o.run(update)
	return e.do("Step", func() error {
		return e.collectively(ctx, "gathering parameters", func() { gatherParameters.Call(o.synchronizers) })
	})
}

// run lends the shards' gradients to the model's own handles too, since a user's optimizer may step
// a list of those that it kept from before it was prepared.
func (o *shardedOptimizer) run(update func()) {
	if _, standard := o.Optimizer.(*optim.Standard); !standard {
		defer o.clearLocalGradients()
		o.clearLocalGradients()
		for _, p := range o.params {
			if p.shard != nil {
				grad := p.shard.Grad()
				p.Tensor.SetGrad(grad)
				grad.Free()
			}
		}
	}
	update()
}

// ZeroGrad drops the gradients of opt's shards, and those that its parameters have accumulated.
func (s *ShardedStrategy) ZeroGrad(opt optim.Optimizer) {
	optim.ZeroGrad(opt)
	if o := s.find(opt); o != nil {
		o.clearLocalGradients()
	}
}

func (o *shardedOptimizer) clearLocalGradients() {
	params := make([]*torch.Tensor, len(o.params))
	for i, p := range o.params {
		params[i] = p.Tensor
	}
	clearGrads.Call(params)
}

// Close is [Strategy.Close]. The optimizers keep only their shards, so extract their state first.
func (s *ShardedStrategy) Close() error {
	if err := s.engine.close(); err != nil {
		return err
	}
	for _, o := range s.optimizers {
		o.dropGuards()
	}
	s.optimizers = nil
	return nil
}
