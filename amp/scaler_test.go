package amp_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

func newScaler(t *testing.T, config amp.ScalerConfig) *amp.GradScaler {
	t.Helper()
	s, err := amp.NewGradScaler(torch.CPU, amp.Float16, config)
	require.NoError(t, err)
	return s
}

// eachPath runs body for both kernel settings, with the flag read by the host and by the kernel.
func eachPath(t *testing.T, config amp.ScalerConfig, body func(*testing.T, *amp.GradScaler)) {
	for _, set := range []torch.KernelSet{torch.KernelsPyTorch, torch.KernelsTuned} {
		for _, lazy := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/lazy=%v", set, lazy), func(t *testing.T) {
				s := newScaler(t, config)
				if lazy {
					s.AsOnAGPU()
				}
				torch.WithKernels(set, func() { body(t, s) })
			})
		}
	}
}

func weights(values ...float32) (*torch.Tensor, []torch.NamedTensor) {
	w := torch.FromSlice(values).SetRequiresGrad(true)
	return w, []torch.NamedTensor{{Name: "w", Tensor: w}}
}

// update runs one whole update in which the first parameter's true gradient is grad everywhere.
func update(t *testing.T, s *amp.GradScaler, opt optim.Optimizer, grad float64) (outcome amp.Outcome, err error) {
	t.Helper()
	torch.Scope(func() {
		optim.ZeroGrad(opt)
		s.Scale(optim.Parameters(opt)[0].Tensor.MulScalar(grad).Sum()).Backward()
		outcome, err = s.Step(t.Context(), opt)
		require.NoError(t, err)
		err = s.Update()
	})
	return outcome, err
}

func stateOf(t *testing.T, s *amp.GradScaler) torch.State {
	t.Helper()
	state, err := s.State()
	require.NoError(t, err)
	return state
}

func TestTrajectoryMatchesPyTorch(t *testing.T) {
	const steps = 30
	overflows := [][]int{{0, 7, 8, 20}, {3, 8, 21}} // for each optimizer
	newModels := func() []*nn.Linear {
		torch.ManualSeed(4)
		return []*nn.Linear{nn.NewLinear(6, 5), nn.NewLinear(5, 2)}
	}
	for python, config := range map[string]amp.ScalerConfig{
		"growth_interval=3": {GrowthInterval: 3}, // grows until float16 really overflows
		"init_scale=1000.1, growth_factor=1.7, backoff_factor=0.3, growth_interval=2": {InitialScale: 1000.1, GrowthFactor: 1.7, BackoffFactor: 0.3, GrowthInterval: 2},
	} {
		t.Run(python, func(t *testing.T) {
			start := newModels()
			x := torch.Randn([]int{steps, 4, 6})
			py := oracle.Run(t, `
				scaler, rows = eval(f"torch.amp.GradScaler('cpu', {arguments})"), []
				opts = [torch.optim.SGD(a.values(), 0.05, momentum=0.9), torch.optim.AdamW(b.values(), 0.01)]
				for step, batch in enumerate(x):
					for opt in opts:
						opt.zero_grad()
					with torch.autocast("cpu", torch.float16):
						y = F.linear(F.linear(batch, a["weight"], a["bias"]), b["weight"], b["bias"])
						loss = F.mse_loss(y, batch[:, :2])
					scaler.scale(loss).backward()
					for model, when, bad in zip((a, b), overflows, (torch.inf, torch.nan)):
						if step in when:
							model["bias"].grad.fill_(bad)
					scaler.unscale_(opts[1])
					nn.utils.clip_grad_norm_([b["weight"], b["bias"]], 0.5)
					before = [m["weight"].clone() for m in (a, b)]
					for opt in opts:
						scaler.step(opt)
					scaler.update()
					rows.append(dict(applied=[not m["weight"].equal(w) for m, w in zip((a, b), before)], state=scaler.state_dict()))`,
				oracle.Vars{"a": nn.StateDict(start[0]), "b": nn.StateDict(start[1]), "x": x, "overflows": overflows, "arguments": python})
			var want []struct {
				Applied []bool
				State   json.RawMessage
			}
			py.Decode("rows", &want)

			eachPath(t, config, func(t *testing.T, s *amp.GradScaler) {
				models := newModels()
				opts := []optim.Optimizer{optim.NewSGD(nn.Parameters(models[0]), 0.05, optim.Momentum(0.9)), optim.NewAdamW(nn.Parameters(models[1]), 0.01)}
				for step, batch := range x.Unbind(0) {
					optim.ZeroGrad(opts[0])
					optim.ZeroGrad(opts[1])
					s.Scale(under(amp.Float16, func() *torch.Tensor {
						return nn.MSE(models[1].Forward(models[0].Forward(batch)), batch.Narrow(1, 0, 2))
					})).Backward()
					for i, bad := range []float64{math.Inf(1), math.NaN()} {
						if slices.Contains(overflows[i], step) {
							models[i].Bias.Grad().FillScalarInPlace(bad)
						}
					}
					require.NoError(t, s.Unscale(t.Context(), opts[1]))
					optim.ClipGradNorm(optim.Parameters(opts[1]), 0.5)
					var outcomes [2]amp.Outcome
					for i, opt := range opts {
						var err error
						outcomes[i], err = s.Step(t.Context(), opt)
						require.NoError(t, err)
					}
					require.NoError(t, s.Update())
					require.Equal(t, want[step].Applied, []bool{outcomes[0].Applied(), outcomes[1].Applied()}, "step %d", step)
					require.JSONEq(t, string(want[step].State), string(stateOf(t, s).Values), "step %d", step)
				}
				for i, name := range []string{"a", "b"} {
					if torch.Kernels() == torch.KernelsPyTorch {
						oracle.EqualDicts(t, py.Dict(name), nn.StateDict(models[i]))
					} else {
						oracle.CloseDicts(t, py.Dict(name), nn.StateDict(models[i]), 1e-3) // float16 magnifies a last bit
					}
				}
			})
		})
	}
}

func TestMomentumAfterAFirstStepThatOverflows(t *testing.T) {
	for dampening, want := range map[float64]float32{0: -2 - 3, 0.5: -2 - 2} {
		eachPath(t, amp.ScalerConfig{}, func(t *testing.T, s *amp.GradScaler) {
			w, params := weights(make([]float32, 40)...)
			opt := optim.NewSGD(params, 1, optim.Momentum(0.5), optim.Dampening(dampening))
			for step, grad := range []float64{math.Inf(1), 2, 2} {
				outcome, err := update(t, s, opt, grad)
				require.NoError(t, err)
				assert.Equal(t, step > 0, outcome.Applied())
			}
			assert.Equal(t, slices.Repeat([]float32{want}, 40), torch.ToSlice[float32](w))
		})
	}
}

func TestFusedUpdatesSeldomReadTheDevice(t *testing.T) {
	s := newScaler(t, amp.ScalerConfig{})
	s.AsOnAGPU()
	_, params := weights(1)
	opt, reads := optim.NewAdamW(params, 0.1), 0
	defer native.Observe(func(c native.Observed) error {
		if c.Name == "tensor.to_go" {
			reads++
		}
		return nil
	})()
	torch.WithKernels(torch.KernelsTuned, func() {
		for range 100 {
			_, err := update(t, s, opt, 1)
			require.NoError(t, err)
		}
	})
	assert.Equal(t, 3, reads, "one for each 31 updates")
}

func TestCollapseIsAnErrorAtOnce(t *testing.T) {
	for _, clean := range []int{0, 1, 17, 31} {
		s := newScaler(t, amp.ScalerConfig{})
		w, params := weights(1)
		opt := optim.NewSGD(params, 1)
		live := torch.LiveTensors()
		for step := range clean + 30 {
			grad := math.NaN()
			if step < clean {
				grad = 1
			}
			_, err := update(t, s, opt, grad)
			require.NoError(t, err)
		}
		assert.LessOrEqual(t, torch.LiveTensors(), live)
		_, err := update(t, s, opt, math.NaN())
		require.ErrorIs(t, err, amp.ErrScaleCollapsed)
		assert.Equal(t, 0x1p-15, s.CurrentScale().Item())
		assert.Equal(t, float64(1-clean), w.Item())
	}
}

func TestAnotherRanksOverflowSkipsTheStep(t *testing.T) {
	var others, calls int
	config := amp.ScalerConfig{InitialScale: 1024, ReduceOverflow: func(_ context.Context, flag *torch.Tensor) error {
		calls++
		flag.AddScalarInPlace(others)
		return nil
	}}
	eachPath(t, config, func(t *testing.T, s *amp.GradScaler) {
		w, params := weights(1)
		opt := optim.NewAdam(params, 0.5)
		others, calls = 3, 0

		outcome, err := s.Step(t.Context(), opt) // this rank has no gradient at all
		require.NoError(t, err)
		require.NoError(t, s.Update())
		assert.False(t, outcome.Applied())

		outcome, err = update(t, s, opt, 1)
		require.NoError(t, err)
		assert.False(t, outcome.Applied())
		assert.Equal(t, 1.0, w.Item())

		others = 0
		outcome, err = update(t, s, opt, 1)
		require.NoError(t, err)
		assert.True(t, outcome.Applied())
		assert.InDelta(t, 0.5, w.Item(), 1e-6, "Adam's first step is the rate")
		assert.Equal(t, 256.0, s.CurrentScale().Item())
		assert.Equal(t, 3, calls)
	})
}

func TestFailedReductionAppliesNothing(t *testing.T) {
	gone := errors.New("rank 1 is gone")
	s := newScaler(t, amp.ScalerConfig{ReduceOverflow: func(context.Context, *torch.Tensor) error { return gone }})
	w, params := weights(1)
	opt := optim.NewSGD(params, 1)
	s.Scale(w.Sum()).Backward()
	require.ErrorIs(t, s.Unscale(t.Context(), opt), gone)
	outcome, err := s.Step(t.Context(), opt)
	require.NoError(t, err)
	assert.False(t, outcome.Applied())
	assert.Equal(t, 1.0, w.Item())
}

// counted has a Step of its own, which the scaler must not go around.
type counted struct {
	*optim.Standard
	steps int
}

func (c *counted) Step() {
	c.steps++
	c.Standard.Step()
}

func TestOwnOptimizerIsSteppedAndSkipped(t *testing.T) {
	eachPath(t, amp.ScalerConfig{}, func(t *testing.T, s *amp.GradScaler) {
		w, params := weights(0)
		opt := &counted{Standard: optim.NewSGD(params, 1)}
		for _, grad := range []float64{1, math.Inf(-1), 2} {
			_, err := update(t, s, opt, grad)
			require.NoError(t, err)
		}
		assert.Equal(t, 2, opt.steps)
		assert.Equal(t, -3.0, w.Item())
	})
}

func TestSparseGradientsAreUnscaled(t *testing.T) {
	s, table := newScaler(t, amp.ScalerConfig{}), nn.NewEmbedding(3, 1, nn.WithSparse(true))
	want := table.Weight.Detach().Sub(torch.FromSlice([]float32{1, 0, 2}, 3, 1))
	s.Scale(table.Forward(torch.FromSlice([]int{2, 0, 2})).Sum()).Backward()
	_, err := s.Step(t.Context(), optim.NewSGD(nn.Parameters(table), 1))
	require.NoError(t, err)
	oracle.Equal(t, want, table.Weight)
}

func TestDisabledScalerPassesThrough(t *testing.T) {
	for _, precision := range []amp.Precision{amp.Float32, amp.BFloat16, amp.Float8} {
		s, err := amp.NewGradScaler(torch.CPU, precision, amp.ScalerConfig{})
		require.NoError(t, err)
		w, params := weights(0, 0)
		opt := optim.NewSGD(params, 1)
		s.Scale(w.Mul(torch.FromSlice([]float64{3, math.Inf(1)})).Sum()).Backward()
		require.NoError(t, s.Unscale(t.Context(), opt))
		outcome, err := s.Step(t.Context(), opt)
		require.NoError(t, errors.Join(err, s.Update(), s.LoadState(stateOf(t, newScaler(t, amp.ScalerConfig{})))))
		assert.True(t, outcome.Applied())
		assert.Equal(t, []float64{-3, math.Inf(-1)}, torch.ToSlice[float64](w))
		assert.False(t, s.Enabled())
		assert.Equal(t, 1.0, s.CurrentScale().Item())
		assert.Zero(t, stateOf(t, s))
	}
}

func TestMisuseIsNamed(t *testing.T) {
	ctx, s := t.Context(), newScaler(t, amp.ScalerConfig{})
	w, params := weights(1)
	opt := optim.NewSGD(params, 1)
	step := func(opt optim.Optimizer) error {
		_, err := s.Step(ctx, opt)
		return err
	}
	require.NoError(t, s.Update(), "an update in which nothing happened")
	w.Sum().Backward()
	require.ErrorContains(t, step(opt), "no loss was scaled")
	assert.Nil(t, s.Scale(nil))
	require.NoError(t, s.Unscale(ctx, opt))
	require.ErrorContains(t, s.Unscale(ctx, opt), "unscaled already")
	_, err := s.State()
	require.ErrorContains(t, err, "an update is under way")
	require.NoError(t, step(opt))
	require.ErrorContains(t, step(opt), "has stepped already")
	require.ErrorContains(t, s.Unscale(ctx, opt), "has stepped already")
	require.NoError(t, s.Update())
	require.NoError(t, step(opt))

	require.ErrorContains(t, step(nil), "it is nil")
	require.ErrorContains(t, step(struct {
		optim.Optimizer
		notes []string
	}{opt, nil}), "pass a pointer")
	half := nn.NewLinear(1, 1, nn.WithDType(torch.Float16))
	half.Weight.Sum().Backward()
	require.ErrorContains(t, step(optim.NewSGD(nn.Parameters(half), 1)), "keep the parameters in float32")

	for message, config := range map[string]amp.ScalerConfig{
		"the scale is -1":           {InitialScale: -1},
		"the scale is 1e+39":        {InitialScale: 1e39},
		"the growth factor is 1":    {GrowthFactor: 1},
		"the backoff factor is NaN": {BackoffFactor: math.NaN()},
		"the growth interval is -1": {GrowthInterval: -1},
		"its minimum 2":             {InitialScale: 1, MinScale: 2},
	} {
		_, err := amp.NewGradScaler(torch.CPU, amp.Float16, config)
		assert.ErrorContains(t, err, message)
	}
}

func TestScalerResumesExactly(t *testing.T) {
	unbroken := newScaler(t, amp.ScalerConfig{InitialScale: 1024, GrowthInterval: 4, GrowthFactor: 3, BackoffFactor: 0.1})
	_, params := weights(1)
	opt, saved := optim.NewSGD(params, 1), stateOf(t, unbroken)
	for _, grad := range []float64{1, 1, 1, 1, 1, math.NaN(), 1, 1, 1, 1} {
		resumed := newScaler(t, amp.ScalerConfig{})
		torch.Scope(func() { require.NoError(t, resumed.LoadState(saved)) })
		for _, s := range []*amp.GradScaler{unbroken, resumed} {
			_, err := update(t, s, opt, grad)
			require.NoError(t, err)
		}
		saved = stateOf(t, resumed)
		require.Equal(t, stateOf(t, unbroken), saved)
	}
	assert.InDelta(t, 1024*3*0.1*3, unbroken.CurrentScale().Item(), 1e-3)
}

func TestScalerLoadStateIsStrictAndAtomic(t *testing.T) {
	good := stateOf(t, newScaler(t, amp.ScalerConfig{InitialScale: 8, GrowthInterval: 5})).Values
	for _, c := range []struct{ from, to, message string }{
		{string(good), "", "not in fp16"},
		{`"scale":8`, `"scale":0`, "the scale is 0"},
		{`"scale"`, `"size"`, "unknown field"},
		{`"_growth_tracker":0`, `"_growth_tracker":5`, "counts 5 updates"},
		{`"growth_factor":2,`, "", "the growth factor is 0"},
	} {
		s := newScaler(t, amp.ScalerConfig{})
		before := stateOf(t, s)
		require.ErrorContains(t, s.LoadState(torch.State{Values: bytes.Replace(good, []byte(c.from), []byte(c.to), 1)}), c.message)
		assert.Equal(t, before, stateOf(t, s))
	}
}
