package ddp

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/optim"
)

var (
	newShards        = native.NewFunc("ddp.shard")
	gatherParameters = native.NewFunc("ddp.gather_parameters")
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
}

// shardedOptimizer is an optimizer whose groups hold this rank's shards.
type shardedOptimizer struct {
	optim.Optimizer
	groups        []*optim.Group
	params        []*shardedParam
	synchronizers []*native.Object // one for each model that it trains
	elementwise   bool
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

// NewShardedStrategy returns a strategy for one run.
func NewShardedStrategy(config Config) *ShardedStrategy {
	return &ShardedStrategy{engine: engine{config: config}}
}

// Start is [Strategy.Start].
func (s *ShardedStrategy) Start(_ context.Context, group *dist.Group) error {
	return s.engine.start(group)
}

// PrepareModel is [Strategy.PrepareModel].
func (s *ShardedStrategy) PrepareModel(ctx context.Context, model any) error {
	return s.engine.do("PrepareModel", func() error {
		_, err := s.engine.prepare(ctx, model, "sharded")
		return err
	})
}

// PrepareOptimizer replaces, for good, the parameters in opt's groups by this rank's shards, and its
// state by theirs. A shard may be empty. The parameters must belong to prepared models, and every
// rank must prepare the same optimizers in the same order. Preparing one again does nothing.
func (s *ShardedStrategy) PrepareOptimizer(ctx context.Context, opt optim.Optimizer) error {
	e := &s.engine
	return e.do("PrepareOptimizer", func() error {
		if opt == nil {
			return errors.New("the optimizer is nil")
		}
		if e.alone() || s.find(opt) != nil {
			return nil
		}
		// A type that embeds a Standard has its methods, but may do more in its own Step.
		standard, isStandard := opt.(*optim.Standard)
		o := &shardedOptimizer{Optimizer: opt, groups: slices.Clone(opt.Groups()), elementwise: isStandard && standard.Elementwise()}
		var facts []comm.Fact
		err := torch.Try(func() { facts = s.listParameters(o) })
		if err := e.comm().For("preparing an optimizer").Agree(ctx, facts, err); err != nil {
			return err
		}
		before := len(e.synchronizers)
		if err := s.shardOptimizer(ctx, o); err != nil {
			e.dropSynchronizers(before)
			return err
		}
		s.optimizers = append(s.optimizers, o)
		return nil
	})
}

// listParameters fills in o.params, and refuses those that cannot be sharded.
func (s *ShardedStrategy) listParameters(o *shardedOptimizer) []comm.Fact {
	if len(o.groups) == 0 || !slices.Equal(o.groups, o.Groups()) {
		native.Fail("%T cannot be sharded: its Groups must return the same live groups each time", o.Optimizer)
	}
	taken, names := map[uintptr]bool{}, map[string]bool{}
	for _, other := range s.optimizers {
		for _, p := range other.params {
			taken[p.identity] = true
		}
	}
	facts := []comm.Fact{{Subject: "the optimizer", Value: fmt.Sprintf("%T, elementwise: %t", o.Optimizer, o.elementwise)}}
	for g, group := range o.groups {
		facts = append(facts, factsOf("parameter", group.Params)...)
		for _, param := range group.Params {
			id := identity(param.Tensor)
			model, at := s.engine.modelOf(id)
			switch {
			case model == nil:
				native.Fail("parameter %q belongs to no prepared model; prepare models before their optimizers", param.Name)
			case taken[id] || names[param.Name]:
				native.Fail("parameter %q is listed twice, or in another optimizer too; sharding needs each in one place", param.Name)
			}
			taken[id] = true
			names[param.Name] = true
			o.params = append(o.params, &shardedParam{NamedTensor: param, identity: id, group: g})
			facts = append(facts, comm.Fact{
				Subject: fmt.Sprintf("the optimizer's %q", param.Name),
				Value:   fmt.Sprintf("%q of %s in group %d", model.params[at].Name, model.name, g),
			})
		}
	}
	return facts
}

// shardOptimizer gives o this rank's shards. If that fails on any rank, o is left as it was.
func (s *ShardedStrategy) shardOptimizer(ctx context.Context, o *shardedOptimizer) error {
	whole, err := o.State()
	if err := s.engine.comm().For("preparing an optimizer").Agree(ctx, nil, err); err != nil {
		return err
	}
	err = attempt.Do(func() error {
		for _, model := range s.engine.models {
			s.shardModel(o, model)
		}
		o.fillGroups(func(p *shardedParam) *torch.Tensor { return p.shard })
		return o.load(whole, false)
	})
	if err = s.engine.comm().For("preparing an optimizer").Agree(ctx, nil, err); err == nil {
		return nil
	}
	o.fillGroups(func(p *shardedParam) *torch.Tensor { return p.Tensor })
	return errors.Join(
		fmt.Errorf("%T cannot be sharded, since it does not take the state of just some parameters: %w", o.Optimizer, err),
		o.LoadState(whole))
}

// shardModel shards the parameters that o has of one model.
func (s *ShardedStrategy) shardModel(o *shardedOptimizer, model *prepared) {
	params := slices.DeleteFunc(slices.Clone(o.params), func(p *shardedParam) bool {
		_, ok := model.index[p.identity]
		return !ok
	})
	if len(params) == 0 {
		return
	}
	// Buckets follow the model's order, not that of the optimizer's groups.
	slices.SortFunc(params, func(a, b *shardedParam) int { return model.index[a.identity] - model.index[b.identity] })
	named := make([]torch.NamedTensor, len(params))
	for i, p := range params {
		named[i] = model.params[model.index[p.identity]]
	}
	synchronizer, shards := s.engine.synchronizer(newShards, model, named, o.elementwise)
	o.synchronizers = append(o.synchronizers, synchronizer)
	for i, p := range params {
		p.shard = (*torch.Tensor)(shards.Tensor(3 * i)).Keep()
		p.offset = shards.Int(3*i + 1)
		p.flat = shards.Bool(3*i + 2)
	}
}

func (o *shardedOptimizer) fillGroups(tensor func(*shardedParam) *torch.Tensor) {
	for _, g := range o.groups {
		g.Params = nil
	}
	for _, p := range o.params {
		if t := tensor(p); t != nil {
			g := o.groups[p.group]
			g.Params = append(g.Params, torch.NamedTensor{Name: p.Name, Tensor: t})
		}
	}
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

// lookUp is find for an optimizer that must have been prepared, and not have gained parameters.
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
		return nil, errors.New("the optimizer's parameters have changed since it was prepared; add every group before that, and freeze those that must wait")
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
		return err
	}); err != nil {
		return err
	}
	if o == nil {
		update()
		return nil
	}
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
func (s *ShardedStrategy) Close() error { return s.engine.close() }
