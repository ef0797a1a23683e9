package ddp

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/clipguard"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// guard makes the calls of package optim that would do the wrong thing with shards say so. It takes
// the place of o's earlier guards.
func (s *ShardedStrategy) guard(o *shardedOptimizer) {
	o.dropGuards()
	var wholes, shards []torch.NamedTensor
	for _, p := range o.params {
		wholes = append(wholes, p.NamedTensor)
		if p.shard != nil {
			shards = append(shards, torch.NamedTensor{Name: p.Name, Tensor: p.shard})
		}
	}
	if hookable, ok := o.Optimizer.(interface{ RegisterStepPreHook(func()) func() }); ok {
		o.guards = append(o.guards, hookable.RegisterStepPreHook(s.refuseStepByHand))
	}
	if !o.replaced {
		o.guards = append(o.guards, clipguard.Add(wholes, s.refuseMovedGradient), clipguard.Add(shards, s.refuseNormOfShards))
	}
}

func (o *shardedOptimizer) dropGuards() {
	for _, remove := range slices.Backward(o.guards) {
		remove()
	}
	o.guards = nil
}

func (s *ShardedStrategy) refuseStepByHand() {
	if !s.stepping {
		native.Fail("opt.Step would update only this rank's shard of the parameters: call acc.Step(ctx, opt)")
	}
}

// refuseMovedGradient lets a program clip what this rank has accumulated, before it is averaged.
func (s *ShardedStrategy) refuseMovedGradient(call string, param torch.NamedTensor) {
	if s.stepping || s.engine.accumulating || s.engine.reductions == 0 || !param.Tensor.RequiresGrad() {
		return
	}
	if torch.Tidy(func() bool { return param.Tensor.Grad() == nil }) {
		native.Fail("optim.%s: the gradient of %q has moved to the ranks' shards: call acc.ClipGradNorm or acc.ClipGradValue with the optimizer",
			call, param.Name)
	}
}

// refuseNormOfShards leaves the other functions, from which a right clipping can be built.
func (s *ShardedStrategy) refuseNormOfShards(call string, param torch.NamedTensor) {
	if call == "ClipGradNorm" && !s.stepping {
		native.Fail("optim.ClipGradNorm: %q is only this rank's shard, so the norm would be too small: call acc.ClipGradNorm(ctx, opt, limit)", param.Name)
	}
}
