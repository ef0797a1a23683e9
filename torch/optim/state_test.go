package optim_test

import (
	"bytes"
	"maps"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

func TestRestartEqualsAnUnbrokenRun(t *testing.T) {
	for _, c := range optimizerCases {
		t.Run(c.name(), func(t *testing.T) {
			eachKernelSet(t, func(t *testing.T) {
				unbroken := c.build(newParams(torch.Float32))
				train(unbroken, 0, 2)
				unbroken.Groups()[0].LR = 1.0 / 300
				train(unbroken, 2, 3)

				params := newParams(torch.Float32)
				resumed := optimizerCase{make: c.make}.build(params) // the settings come from the state
				for i, p := range optim.Parameters(unbroken) {
					params[i].Tensor.Detach().CopyInPlace(p.Tensor.Detach())
				}
				torch.Scope(func() { require.NoError(t, resumed.LoadState(stateOf(t, unbroken))) })

				train(unbroken, 3, 6) // would spoil the other if the state were shared
				train(resumed, 3, 6)
				oracle.EqualDicts(t, snapshot(t, unbroken), snapshot(t, resumed))
			})
		})
	}
}

func TestLoadStateIsStrictAndAtomic(t *testing.T) {
	build := func(make constructor, steps int) *optim.Standard {
		opt := optimizerCase{make: make}.build(newParams(torch.Float32))
		train(opt, 0, steps)
		return opt
	}
	source := build(optim.NewAdamW, 5)
	source.Groups()[0].LR = 0.5
	put := func(key string, tensor *torch.Tensor) func(*torch.State) {
		return func(s *torch.State) { s.Tensors[key] = tensor }
	}
	replace := func(from, to string) func(*torch.State) {
		return func(s *torch.State) { s.Values = bytes.Replace(s.Values, []byte(from), []byte(to), 1) }
	}
	freed := torch.Zeros([]int{70})
	freed.Free()
	for message, spoil := range map[string]func(*torch.State){
		"it has no settings":                     func(s *torch.State) { s.Values = nil },
		"unexpected EOF":                         func(s *torch.State) { s.Values = s.Values[:20] },
		`it was saved by "Adam"`:                 func(s *torch.State) { *s = stateOf(t, build(optim.NewAdam, 1)) },
		"it has 1 parameter groups":              func(s *torch.State) { *s = stateOf(t, optim.NewAdamW(newParams(torch.Float32), 1)) },
		"group 0: the learning rate is -0.5":     replace("0.5", "-0.5"),
		`unknown field "beta3"`:                  replace("beta2", "beta3"),
		`"head.weight.exp_avg" is missing`:       func(s *torch.State) { delete(s.Tensors, "head.weight.exp_avg") },
		`"other.step" belongs to none`:           put("other.step", torch.Ones(nil)),
		`"step" belongs to none`:                 put("step", torch.Ones(nil)),
		`has no slot "sum"`:                      put("gain.sum", torch.Ones(nil)),
		`"head.weight.exp_avg" has shape [7 10]`: put("head.weight.exp_avg", torch.Ones([]int{7, 10})),
		`"gain.step" is not a count`:             put("gain.step", torch.Full(nil, -1.0)),
		`"gain.exp_avg" is nil`:                  put("gain.exp_avg", nil),
		"use of a freed tensor":                  put("head.weight.exp_avg", freed),
	} {
		t.Run(message, func(t *testing.T) {
			opt, state := build(optim.NewAdamW, 2), stateOf(t, source)
			state.Tensors = maps.Clone(state.Tensors)
			spoil(&state)
			before, settings := snapshot(t, opt), stateOf(t, opt).Values
			require.ErrorContains(t, opt.LoadState(state), message)
			oracle.EqualDicts(t, before, snapshot(t, opt))
			assert.Equal(t, settings, stateOf(t, opt).Values)
		})
	}
}

func TestLoadingAnEarlierStateForgetsLaterSteps(t *testing.T) {
	opt := optim.NewAdam(newParams(torch.Float32), 0.1)
	fresh := stateOf(t, opt)
	train(opt, 0, 2)
	require.NoError(t, opt.LoadState(fresh))
	assert.Empty(t, stateOf(t, opt).Tensors)
}

func TestSetBaseLRsKeepsWhatAPlateauHasDone(t *testing.T) {
	opt := optim.NewSGD([]torch.NamedTensor{{Name: "w", Tensor: torch.Ones(nil)}}, 1)
	scheduler := optim.NewScheduler(opt, optim.WarmUp(2, optim.Plateau{Factor: 0.5}))
	for range 4 {
		scheduler.Step()
		scheduler.Observe(1)
	}
	require.Equal(t, 0.25, opt.Groups()[0].LR)
	scheduler.SetBaseLRs(3)
	require.Equal(t, []float64{3}, scheduler.BaseLRs())
	require.Equal(t, 0.75, opt.Groups()[0].LR)
	require.ErrorContains(t, torch.Try(func() { scheduler.SetBaseLRs(1, 2) }), "each of 1 groups")
}
