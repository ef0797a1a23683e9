package ddp_test

import (
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

func TestSharded(t *testing.T) {
	runScenarios(t, 3, shardedOnly, []scenario{
		{"each optimizer equals its unsharded self", eachOptimizer},
		{"shards are disjoint and cover the gradient", shardsCover},
		{"one optimizer for two models, two for one", mixedOptimizers},
		{"a skipped update", func(r *rank) {
			model, alone := twins(newMLP)
			r.start(ddp.Config{})
			opt := r.prepare(model)
			r.backward(lossOf(model, r.Rank()))
			require.NoError(r, r.shards().Step(r.Context(), opt, func() {}))
			oracle.EqualDicts(r, nn.StateDict(alone), nn.StateDict(model))
		}},
		{"weights loaded after preparing", func(r *rank) {
			model := newMLP()
			r.start(ddp.Config{})
			opt, alone := r.prepare(model), newMLP()
			aloneOpt := newAdamW(alone)
			require.NoError(r, nn.LoadStateDict(model, nn.StateDict(alone)))
			r.trainBoth(0, alone, aloneOpt, model, opt)
		}},
		{"a bad state changes nothing", badState},
		{"refusals", refusals},
	})
}

// trainBoth makes one update with the strategy and one without, and compares them.
func (r *rank) trainBoth(step int, alone nn.Layer, aloneOpt optim.Optimizer, model nn.Layer, opt optim.Optimizer) {
	r.Helper()
	r.backward(lossOf(model, step, r.Rank()))
	r.step(opt)
	r.stepAlone(aloneOpt, r.lossesOf(alone, step)...)
	r.matches(alone, aloneOpt, model, opt)
}

// layerwise looks at each parameter as a whole, so it would be wrong on a cut one.
var layerwise = optim.Rule{
	Name: "layerwise", Slots: []string{"trace"},
	Update: func(g *optim.Group, param, grad *torch.Tensor, slots []*torch.Tensor, _ int) {
		slots[0].MulScalarInPlace(0.5).AddInPlace(grad.Div(grad.LinalgVectorNorm()))
		param.SubInPlace(slots[0].MulScalar(g.LR))
	},
}

// homemade steps a list of its own, rather than its groups, and has state unlike its parameters.
type homemade struct {
	group  optim.Group
	params []torch.NamedTensor
	norms  map[string]*torch.Tensor
}

func newHomemade(params []torch.NamedTensor) *homemade {
	return &homemade{optim.Group{Params: params}, params, map[string]*torch.Tensor{}}
}

func (o *homemade) Groups() []*optim.Group      { return []*optim.Group{&o.group} }
func (o *homemade) State() (torch.State, error) { return torch.State{Tensors: o.norms}, nil }

func (o *homemade) Step() {
	for _, p := range o.params {
		if grad := p.Tensor.Grad(); grad != nil {
			norms := grad.Abs().Sum(torch.Dim(-1), torch.KeepDim())
			if old := o.norms[p.Name+".row.norms"]; old != nil {
				norms = norms.Add(old)
			}
			o.norms[p.Name+".row.norms"] = norms.Keep()
			p.Tensor.Detach().SubInPlace(grad.Div(norms).MulScalar(0.1))
		}
	}
}

func (o *homemade) LoadState(state torch.State) error {
	norms := map[string]*torch.Tensor{}
	for key, t := range state.Tensors {
		norms[key] = t.Clone().Keep()
	}
	o.norms = norms
	return nil
}

func eachOptimizer(r *rank) {
	type params = []torch.NamedTensor
	for _, build := range []func(p params) optim.Optimizer{
		func(p params) optim.Optimizer { return optim.NewSGD(p, 0.1, optim.Momentum(0.9), optim.Nesterov()) },
		func(p params) optim.Optimizer { return optim.NewAdam(p, 0.01, optim.AMSGrad()) },
		func(p params) optim.Optimizer { return optim.NewRMSprop(p, 0.01, optim.Centered()) },
		func(p params) optim.Optimizer { return optim.NewAdagrad(p, 0.01) },
		func(p params) optim.Optimizer {
			opt := optim.NewAdamW(params{p[3], p[1]}, 0.05, optim.WeightDecay(0))
			opt.AddGroup(params{p[0], p[2]}, 0.01, optim.WeightDecay(0.5))
			return opt
		},
		func(p params) optim.Optimizer { return optim.New(layerwise, p, 0.1) },
		func(p params) optim.Optimizer { return newHomemade(p) },
	} {
		model, alone := twins(newMLP)
		opt, aloneOpt := build(nn.Parameters(model)), build(nn.Parameters(alone))
		// It has state already when it is prepared.
		r.stepAlone(opt, lossOf(model))
		r.stepAlone(aloneOpt, lossOf(alone))
		r.start(ddp.Config{BucketBytes: 100})
		r.prepareWith(model, opt)
		r.trainBoth(0, alone, aloneOpt, model, opt)

		// It goes back to an earlier state: that of an unsharded optimizer, and then its own.
		for step, from := range []func() torch.State{
			func() torch.State { state, _ := aloneOpt.State(); return state },
			func() torch.State { return r.state(opt) },
		} {
			state, dict := from(), cloned(nn.StateDict(model))
			state.Tensors = cloned(state.Tensors)
			r.backward(lossOf(model, 9, r.Rank()))
			r.step(opt)
			require.NoError(r, nn.LoadStateDict(model, dict))
			require.NoError(r, r.shards().ReplaceState(r.Context(), opt, state))
			r.trainBoth(step+1, alone, aloneOpt, model, opt)
		}
	}
}

func cloned(dict map[string]*torch.Tensor) map[string]*torch.Tensor {
	clones := map[string]*torch.Tensor{}
	for key, t := range dict {
		clones[key] = t.Detach().Clone()
	}
	return clones
}

func shardsCover(r *rank) {
	model, alone := twins(newMLP)
	r.start(ddp.Config{})
	opt := r.prepare(model)
	r.backward(lossOf(model, 0, r.Rank()))
	for _, loss := range r.lossesOf(alone, 0) {
		loss.DivScalar(r.Size()).Backward()
	}
	norm := optim.GradNorm(optim.Parameters(opt), 2).Item()
	totals := []float64{norm * norm, 0}
	for _, shard := range optim.Parameters(opt) {
		totals[1] += float64(shard.Tensor.Numel())
	}
	require.InDelta(r, 67.0/3, totals[1], 2)
	require.NoError(r, r.AllReduceFloats(r.Context(), totals, dist.Sum))
	want := optim.GradNorm(nn.Parameters(alone), 2).Item()
	require.InDeltaSlice(r, []float64{want * want, 67}, totals, 1e-6)
	require.True(r, r.shards().ShardsGradients())
	for _, p := range nn.Parameters(model) {
		require.Nil(r, p.Tensor.Grad(), p.Name)
	}

	require.NoError(r, r.strategy.Backward(r.Context(), lossOf(model), false))
	r.zeroGrad(opt)
	for _, p := range slices.Concat(nn.Parameters(model), optim.Parameters(opt)) {
		require.Nil(r, p.Tensor.Grad(), p.Name)
	}
}

func mixedOptimizers(r *rank) {
	model, alone := twins(func() *nn.Sequential { return nn.NewSequential(newMLP(), newMLP()) })
	optimizers := func(m *nn.Sequential) []optim.Optimizer {
		params := nn.Parameters(m)
		return []optim.Optimizer{optim.NewAdamW(params[:7], 0.01), optim.New(layerwise, params[7:], 0.1)}
	}
	opts, aloneOpts := optimizers(model), optimizers(alone)
	r.start(ddp.Config{})
	require.NoError(r, r.strategy.PrepareModel(r.Context(), model.Layers[0]))
	r.prepareWith(model.Layers[1], opts[0])
	r.prepareWith(model.Layers[1], opts[1])
	r.backward(lossOf(model, 0, r.Rank()))
	r.step(opts[0])
	r.step(opts[1])
	r.stepAlone(aloneOpts[0], r.lossesOf(alone, 0)...)
	r.stepAlone(aloneOpts[1])
	r.matches(alone, aloneOpts[0], model, opts[0])
	r.matches(alone, aloneOpts[1], model, opts[1])
}

func badState(r *rank) {
	model, alone := twins(newMLP)
	r.start(ddp.Config{})
	opt, aloneOpt := r.prepare(model), newAdamW(alone)
	r.trainBoth(0, alone, aloneOpt, model, opt)
	good, err := aloneOpt.State()
	require.NoError(r, err)
	with := func(key string, t *torch.Tensor) torch.State {
		tensors := maps.Clone(good.Tensors)
		tensors[key] = t
		return torch.State{Tensors: tensors, Values: good.Values}
	}
	for want, state := range map[string]torch.State{
		`"0.weight.exp_avg" has shape [4 7], but its parameter has shape [7 4]`: with("0.weight.exp_avg", torch.Zeros([]int{4, 7})),
		`"9.weight.exp_avg" belongs to none`:                                    with("9.weight.exp_avg", torch.Zeros([]int{7, 4})),
		`"2.bias.step" is nil`:                                                  with("2.bias.step", nil),
		"it has no settings":                                                    {Tensors: good.Tensors},
	} {
		require.ErrorContains(r, r.shards().ReplaceState(r.Context(), opt, state), want)
	}
	r.trainBoth(1, alone, aloneOpt, model, opt)
}

// These break the contract of an optimizer in one way each.
type (
	copiesGroups struct{ *homemade }
	needsAll     struct{ *homemade }
	countsInJSON struct{ *homemade }
)

func (o copiesGroups) Groups() []*optim.Group { return []*optim.Group{new(o.group)} }

func (o needsAll) LoadState(torch.State) error {
	if len(o.group.Params) != len(o.params) {
		return errors.New("some parameters are missing")
	}
	return nil
}

func (o countsInJSON) State() (torch.State, error) {
	values, err := json.Marshal(map[string]string{"first": o.group.Params[0].Name})
	return torch.State{Values: values}, err
}

func refusals(r *rank) {
	model, alone := twins(newMLP)
	params := nn.Parameters(model)
	r.start(ddp.Config{})
	s, ctx, opt := r.shards(), r.Context(), optim.NewAdamW(params, 0.01)
	require.ErrorContains(r, s.PrepareOptimizer(ctx, opt), `"0.weight" belongs to no prepared model`)
	require.NoError(r, s.PrepareModel(ctx, model))
	require.ErrorContains(r, r.tryBackward(lossOf(model)), "no optimizer has been prepared")
	require.ErrorContains(r, s.Step(ctx, opt, opt.Step), "has not been prepared")
	require.ErrorContains(r, s.PrepareOptimizer(ctx, optim.NewSGD(params[r.Rank():], 1)), `rank 0 has parameter "0.weight" but rank 1 does not`)
	require.ErrorContains(r, s.PrepareOptimizer(ctx, copiesGroups{newHomemade(params)}), "the same live groups")
	greedy := needsAll{newHomemade(params)}
	require.ErrorContains(r, s.PrepareOptimizer(ctx, greedy), "some parameters are missing")
	require.Equal(r, params, greedy.group.Params)

	require.NoError(r, s.PrepareOptimizer(ctx, opt))
	r.trainBoth(0, alone, newAdamW(alone), model, opt)
	require.NoError(r, s.PrepareOptimizer(ctx, optim.NewSGD(params, 1)))
	require.ErrorContains(r, s.Step(ctx, opt, opt.Step), "a later optimizer has taken over")

	other := newMLP()
	_, err := s.ExtractState(ctx, r.prepareWith(other, countsInJSON{newHomemade(nn.Parameters(other))}))
	require.ErrorContains(r, err, "must be among its Tensors")
	opt.AddGroup(optim.Prefixed("late", nn.Parameters(newMLP())), 1)
	require.ErrorContains(r, s.Step(ctx, opt, opt.Step), "have changed since it was prepared")
}
