package ddp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

var newShards = native.NewFunc("ddp.shard")

// PrepareOptimizer replaces, for good, the parameters in opt's groups by this rank's shards, and its
// state by theirs. A shard may be empty. The parameters must belong to prepared models, and every
// rank must prepare the same optimizers in the same order. Preparing one again shards the parameters
// that it has gained, and otherwise does nothing. An optimizer that has parameters of an earlier one
// takes its place, and the earlier one refuses to step.
func (s *ShardedStrategy) PrepareOptimizer(ctx context.Context, opt optim.Optimizer) error {
	e := &s.engine
	return e.do("PrepareOptimizer", func() error {
		if opt == nil {
			return errors.New("the optimizer is nil")
		}
		if _, err := s.lookUp(opt); e.alone() || err == nil {
			return nil
		}
		// The work is done on a copy, which counts only if every rank succeeds.
		known, o := s.find(opt), newShardedOptimizer(opt)
		if known != nil {
			*o = *known
			o.groups = slices.Clone(opt.Groups())
		}
		var facts []comm.Fact
		var added []*shardedParam
		err := torch.Try(func() { added, facts = s.listParameters(o) })
		if err := e.comm().For("preparing an optimizer").Agree(ctx, facts, err); err != nil {
			return err
		}
		before := len(e.synchronizers)
		if err := s.shardOptimizer(ctx, o, added); err != nil {
			e.dropSynchronizers(e.synchronizers[before:])
			return err
		}
		s.replaceOwnersOf(added)
		if known == nil {
			known = o
			s.optimizers = append(s.optimizers, o)
		}
		*known = *o
		s.guard(known)
		return nil
	})
}

func newShardedOptimizer(opt optim.Optimizer) *shardedOptimizer {
	// A type that embeds a Standard has its methods, but may do more in its own Step.
	standard, isStandard := opt.(*optim.Standard)
	return &shardedOptimizer{Optimizer: opt, groups: slices.Clone(opt.Groups()), elementwise: isStandard && standard.Elementwise()}
}

// listParameters returns what o's groups hold besides its shards, and refuses what cannot be sharded.
func (s *ShardedStrategy) listParameters(o *shardedOptimizer) (added []*shardedParam, facts []comm.Fact) {
	if len(o.groups) == 0 || !slices.Equal(o.groups, o.Groups()) {
		native.Fail("%T cannot be sharded: its Groups must return the same live groups each time", o.Optimizer)
	}
	taken, names, shards := map[uintptr]bool{}, map[string]bool{}, map[*torch.Tensor]bool{}
	for _, p := range o.params {
		taken[p.identity] = true
		names[p.Name] = true
		if p.shard != nil {
			shards[p.shard] = true
		}
	}
	facts = []comm.Fact{{Subject: "the optimizer", Value: fmt.Sprintf("%T, elementwise: %t", o.Optimizer, o.elementwise)}}
	for g, group := range o.groups {
		for _, param := range group.Params {
			if shards[param.Tensor] {
				delete(shards, param.Tensor)
				continue
			}
			id := identity(param.Tensor)
			model, at := s.engine.modelOf(id)
			switch {
			case model == nil:
				native.Fail("parameter %q belongs to no prepared model; prepare models before their optimizers", param.Name)
			case taken[id] || names[param.Name]:
				native.Fail("parameter %q is listed twice; sharding needs each in one place", param.Name)
			}
			taken[id] = true
			names[param.Name] = true
			added = append(added, &shardedParam{NamedTensor: param, identity: id, group: g})
			facts = append(facts, factsOf("parameter", []torch.NamedTensor{param})...)
			facts = append(facts, comm.Fact{
				Subject: fmt.Sprintf("the optimizer's %q", param.Name),
				Value:   fmt.Sprintf("%q of %s in group %d", model.params[at].Name, model.name, g),
			})
		}
	}
	if len(shards) > 0 {
		native.Fail("parameters have been taken out of the optimizer since it was sharded; freeze them instead, or prepare a new optimizer")
	}
	return added, facts
}

// shardOptimizer gives o this rank's shards of the added parameters. If that fails on any rank, the
// optimizer is left as it was.
func (s *ShardedStrategy) shardOptimizer(ctx context.Context, o *shardedOptimizer, added []*shardedParam) error {
	state, err := o.State()
	if err := s.engine.comm().For("preparing an optimizer").Agree(ctx, nil, err); err != nil {
		return err
	}
	before := make([][]torch.NamedTensor, len(o.groups))
	for i, g := range o.groups {
		before[i] = g.Params
	}
	again := len(o.params) > 0
	o.params = slices.Concat(o.params, added)
	err = attempt.Do(func() error {
		for _, model := range s.engine.models {
			s.shardModel(o, model, added)
		}
		o.fillGroups()
		if again && !hasStateOf(state, added) { // loading would copy all the rest
			return nil
		}
		return o.load(state, again)
	})
	if err = s.engine.comm().For("preparing an optimizer").Agree(ctx, nil, err); err == nil {
		return nil
	}
	for i, g := range o.groups {
		g.Params = before[i]
	}
	return errors.Join(
		fmt.Errorf("%T cannot be sharded, since it does not take the state of just some parameters: %w", o.Optimizer, err),
		o.LoadState(state))
}

func hasStateOf(state torch.State, params []*shardedParam) bool {
	for key := range state.Tensors {
		if slices.ContainsFunc(params, func(p *shardedParam) bool { return strings.HasPrefix(key, p.Name) }) {
			return true
		}
	}
	return false
}

// shardModel shards those of the added parameters that are one model's.
func (s *ShardedStrategy) shardModel(o *shardedOptimizer, model *prepared, added []*shardedParam) {
	params := slices.DeleteFunc(slices.Clone(added), func(p *shardedParam) bool {
		owner, _ := s.engine.modelOf(p.identity)
		return owner != model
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
	mayCut := o.elementwise && !cutsWouldRoundApart(model.params, s.tensorSize)
	synchronizer, shards := s.engine.synchronizer(newShards, model, named, mayCut)
	o.synchronizers = append(slices.Clip(o.synchronizers), synchronizer)
	for i, p := range params {
		p.shard = (*torch.Tensor)(shards.Tensor(3 * i)).Keep()
		p.offset = shards.Int(3*i + 1)
		p.flat = shards.Bool(3*i + 2)
		if p.shard == nil {
			continue
		}
		var run *placement.Span
		if p.flat {
			run = &placement.Span{Start: p.offset, Length: p.shard.Numel()}
		}
		placement.SetShard(p.shard, p.Tensor, run, true, s.tensorRank == 0)
	}
}

// cutsWouldRoundApart reports whether a tensor group's ranks have unequal parts of some layer on the CPU. They would then
// cut the parameters that they all have at different places. The fused steps round a shard's last few elements in
// another way than the rest, so those copies would drift apart.
func cutsWouldRoundApart(params []torch.NamedTensor, tensorSize int) bool {
	return slices.ContainsFunc(params, func(p torch.NamedTensor) bool {
		split := placement.Of(p.Tensor)
		return split != nil && p.Tensor.Device() == torch.CPU && p.Tensor.Size(split.Dim)*tensorSize != split.Whole[split.Dim]
	})
}

func (o *shardedOptimizer) fillGroups() {
	for _, g := range o.groups {
		g.Params = nil
	}
	for _, p := range o.params {
		if p.shard != nil {
			g := o.groups[p.group]
			g.Params = append(g.Params, torch.NamedTensor{Name: p.Name, Tensor: p.shard})
		}
	}
}

// replaceOwnersOf retires the optimizers that have any of these parameters. One can still be saved,
// but gets no more gradients and refuses to step.
func (s *ShardedStrategy) replaceOwnersOf(params []*shardedParam) {
	moved := map[uintptr]bool{}
	for _, p := range params {
		moved[p.identity] = true
	}
	for _, o := range s.optimizers {
		if !o.replaced && slices.ContainsFunc(o.params, func(p *shardedParam) bool { return moved[p.identity] }) {
			s.engine.dropSynchronizers(o.synchronizers)
			o.replaced = true
			optim.ZeroGrad(o)
			s.guard(o)
		}
	}
}
