package fsdp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/clipguard"
	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

// shardedOptimizer is an optimizer whose groups hold this rank's shards.
type shardedOptimizer struct {
	params []torch.NamedTensor // the models' own
	guards []func()            // each removes one
}

// PrepareOptimizer replaces, for good, the parameters in opt's groups by this rank's shards. A rank that has
// none of a parameter is left without it. Preparing one again does so for the parameters that it has gained.
func (s *Strategy) PrepareOptimizer(ctx context.Context, opt optim.Optimizer) error {
	return s.do("PrepareOptimizer", func() error {
		standard, _ := opt.(*optim.Standard)
		var added []torch.NamedTensor
		err := s.checkKind(opt)
		if err == nil {
			added, err = s.unsharded(standard)
		}
		if err := (*comm.Group)(s.axes.Data).For("preparing an optimizer").Agree(ctx, factsOf("parameter", added), err); err != nil {
			return err
		}
		for _, g := range standard.Groups() {
			g.Params = shardsOf(g.Params)
		}
		if s.optimizers[standard] == nil {
			s.optimizers[standard] = &shardedOptimizer{}
		}
		o := s.optimizers[standard]
		o.params = append(o.params, added...)
		o.dropGuards()
		wholes := tensorsOf(o.params)
		o.guards = []func(){
			standard.RegisterStepPreHook(func() { s.invalidate(changing(wholes)) }),
			clipguard.Add(o.params, refuseMovedGradient),
			clipguard.Add(optim.Parameters(standard), refuseNormOfShards),
		}
		return nil
	})
}

// changing leaves out the frozen parameters that a step passes over. Marked as written to, they would count as trained
// for gallop.Trainable once a rank has been replaced.
func changing(params []*torch.Tensor) []*torch.Tensor {
	return slices.DeleteFunc(slices.Clone(params), func(p *torch.Tensor) bool {
		if p.RequiresGrad() {
			return false
		}
		shard := placement.ShareOf(p).Local
		return shard == nil || shard.Grad() == nil
	})
}

func (s *Strategy) checkKind(opt optim.Optimizer) error {
	standard, ok := opt.(*optim.Standard)
	switch {
	case !ok:
		return fmt.Errorf("a %T cannot be fully sharded: use one of package optim's, or write it as an optim.Rule", opt)
	case !standard.Elementwise() && !s.config.Elementwise:
		return errors.New("an optim.Rule would get flat runs of a parameter's elements: if it treats each element on its own, set fsdp.Config.Elementwise")
	}
	return nil
}

// unsharded returns the parameters that the optimizer still has whole.
func (s *Strategy) unsharded(opt *optim.Standard) (added []torch.NamedTensor, err error) {
	state, err := opt.State()
	if err != nil {
		return nil, err
	}
	stepped := map[string]bool{}
	for key := range state.Tensors {
		stepped[key[:strings.LastIndexByte(key, '.')]] = true
	}
	for _, p := range optim.Parameters(opt) {
		switch part := placement.Of(p.Tensor); {
		case part != nil && part.Run != nil:
		case !s.isSharded(p):
			return nil, fmt.Errorf("parameter %q belongs to no prepared model; prepare models before their optimizers", p.Name)
		case stepped[p.Name]:
			return nil, fmt.Errorf("the optimizer already has state for the whole of %q: prepare it before it steps or is loaded", p.Name)
		default:
			added = append(added, p)
		}
	}
	return added, nil
}

func shardsOf(params []torch.NamedTensor) (shards []torch.NamedTensor) {
	for _, p := range params {
		if store := placement.StoreOf(p.Tensor); store != nil {
			p.Tensor = store.Shard
		}
		if p.Tensor != nil {
			shards = append(shards, p)
		}
	}
	return shards
}

func (o *shardedOptimizer) dropGuards() {
	for _, remove := range slices.Backward(o.guards) {
		remove()
	}
	o.guards = nil
}

func refuseMovedGradient(call string, param torch.NamedTensor) {
	if param.Tensor.RequiresGrad() {
		native.Fail("optim.%s: the gradient of %q is in the ranks' shards: call acc.ClipGradNorm or acc.ClipGradValue with the optimizer", call, param.Name)
	}
}

// refuseNormOfShards leaves the other functions, from which a right clipping can be built.
func refuseNormOfShards(call string, param torch.NamedTensor) {
	if call == "ClipGradNorm" {
		native.Fail("optim.ClipGradNorm: %q is only this rank's shard, so the norm would be too small: call acc.ClipGradNorm(ctx, opt, limit)", param.Name)
	}
}
