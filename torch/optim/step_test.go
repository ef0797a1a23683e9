package optim_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

// Skipping the first step is where PyTorch's fused momentum SGD goes wrong.
func TestSkippedStepsLeaveNoTrace(t *testing.T) {
	for _, c := range optimizerCases {
		t.Run(c.name(), func(t *testing.T) {
			eachKernelSet(t, func(t *testing.T) {
				unbroken, params := c.build(newParams(torch.Float32)), newParams(torch.Float32)
				train(unbroken, 0, 4)
				opt := c.build(params)
				for step := range 4 {
					for _, p := range params {
						p.Tensor.SetGrad(p.Tensor.FullLike(math.Inf(1)))
					}
					opt.StepUnless(torch.FromScalar(step + 1)) // a sum over ranks may be above 1
					setGrads(params, step)
					opt.StepUnless(torch.Zeros([]int{1}))
				}
				oracle.EqualDicts(t, snapshot(t, unbroken), snapshot(t, opt))
			})
		})
	}
}

func TestStepKeepsGradientsAndFreesItsTensors(t *testing.T) {
	for _, c := range optimizerCases {
		t.Run(c.name(), func(t *testing.T) {
			eachKernelSet(t, func(t *testing.T) {
				params := newParams(torch.Float32)
				opt := c.build(params)
				torch.Scope(func() { train(opt, 1, 3) }) // the state must outlive this scope
				grads := setGrads(params, 1)
				live := torch.LiveTensors()
				opt.Step()
				assert.LessOrEqual(t, torch.LiveTensors(), live)
				for i, want := range setGrads(params, 1) {
					oracle.Equal(t, want, grads[i])
				}
			})
		})
	}
}

func TestFusedStepMakesFewCallsAndReadsNothing(t *testing.T) {
	for name, build := range map[string]constructor{"sgd": optim.NewSGD, "adam": optim.NewAdamW, "adagrad": optim.NewAdagrad} {
		var params []torch.NamedTensor
		for i := range 10 {
			params = append(params, optim.Prefixed(fmt.Sprint(i), newParams(torch.Float32))...)
		}
		opt, skip := build(params, 0.1), torch.Zeros(nil)
		torch.WithKernels(torch.KernelsTuned, func() {
			train(opt, 1, 2)
			assert.Equal(t, []string{"optim.kinds", "optim." + name}, callsOf(opt.Step))
			assert.Equal(t, []string{"tensor.numel", "optim.kinds", "optim." + name}, callsOf(func() { opt.StepUnless(skip) }))
		})
	}
}

func TestSGDAvoidsTheCPUKernelFor16BitParameters(t *testing.T) {
	for _, dtype := range []torch.DType{torch.BFloat16, torch.Float16} {
		torch.WithKernels(torch.KernelsTuned, func() {
			assert.NotContains(t, callsOf(func() { train(optim.NewSGD(newParams(dtype), 0.1), 0, 1) }), "optim.sgd")
		})
	}
}

func callsOf(f func()) (names []string) {
	defer native.Observe(func(call native.Observed) error {
		names = append(names, call.Name)
		return nil
	})()
	f()
	return names
}

// The fused kernels ignore strides.
func TestAnyLayoutGivesTheSameUpdate(t *testing.T) {
	transposed := func(x *torch.Tensor) *torch.Tensor { return x.T().Contiguous().T() }
	same := func(x *torch.Tensor) *torch.Tensor { return x }
	spaced := func(x *torch.Tensor) *torch.Tensor { return torch.Stack([]*torch.Tensor{x, x}, 2).Select(2, 0) }
	for name, layout := range map[string]struct {
		param, grad func(*torch.Tensor) *torch.Tensor
	}{
		"transposed parameter": {transposed, same},
		"transposed gradient":  {same, transposed},
		"parameter with gaps":  {spaced, same},
		"gradient with gaps":   {same, spaced},
	} {
		t.Run(name, func(t *testing.T) {
			eachKernelSet(t, func(t *testing.T) {
				plain, odd := newParams(torch.Float64)[:2], newParams(torch.Float64)[:2]
				want, got := optim.NewAdam(plain, 0.1), optim.NewAdam(odd, 0.1)
				train(want, 1, 6)
				train(got, 1, 3) // so that the state has the old layout
				weight := odd[0].Tensor
				weight.SetData(layout.param(weight.Detach()))
				for step := 3; step < 6; step++ {
					weight.SetGrad(layout.grad(setGrads(odd, step)[0]))
					got.Step()
				}
				oracle.CloseDicts(t, snapshot(t, want), snapshot(t, got), 1e-13)
			})
		})
	}
}

func TestStateFollowsAParameterToAnotherDType(t *testing.T) {
	eachKernelSet(t, func(t *testing.T) {
		params := newParams(torch.Float32)
		want, got := optim.NewAdamW(newParams(torch.Float32), 0.1), optim.NewAdamW(params, 0.1)
		train(want, 1, 3)
		train(got, 1, 2)
		grad, weight := setGrads(params, 2)[0], params[0].Tensor
		weight.SetData(weight.Detach().To(torch.Float64))
		weight.SetGrad(grad.To(torch.Float64))
		got.Step()

		wanted := snapshot(t, want)
		for _, key := range []string{"fc.weight", "fc.weight.exp_avg", "fc.weight.exp_avg_sq"} {
			wanted[key] = wanted[key].To(torch.Float64)
		}
		oracle.CloseDicts(t, wanted, snapshot(t, got), 1e-6)
	})
}

func TestResizedParameterIsAnError(t *testing.T) {
	eachKernelSet(t, func(t *testing.T) {
		params := newParams(torch.Float32)
		opt := optim.NewAdamW(params, 0.1)
		train(opt, 1, 2)
		params[0].Tensor.SetData(torch.Zeros([]int{500, 500}))
		require.ErrorContains(t, torch.Try(opt.Step), "a parameter has shape [500, 500]")
		require.ErrorContains(t, torch.Try(func() { train(opt, 2, 3) }), "its optimizer state has shape [9, 23]")
	})
}

func TestParametersCanBeReplacedByShards(t *testing.T) {
	eachKernelSet(t, func(t *testing.T) {
		opt := optimizerCase{make: optim.NewAdamW}.build(newParams(torch.Float32))
		shard := func(size int) *torch.Tensor { return torch.Ones([]int{size}).SetRequiresGrad(true) }
		opt.Groups()[0].Params = []torch.NamedTensor{{Name: "fc.weight", Tensor: shard(5)}, {Name: "fc.bias", Tensor: shard(0)}}
		opt.Groups()[1].Params = nil
		train(opt, 1, 2)
		state := stateOf(t, opt)
		assert.Len(t, state.Tensors, 6)
		assert.Equal(t, []int{5}, state.Tensors["fc.weight.exp_avg"].Shape())
		require.NoError(t, opt.LoadState(state))

		opt.Groups()[0].Params = nil
		optim.ZeroGrad(opt)
		opt.Step()
		assert.Empty(t, stateOf(t, opt).Tensors)
	})
}

func TestStepInvalidatesAGraphThatNeedsTheOldWeights(t *testing.T) {
	eachKernelSet(t, func(t *testing.T) {
		params := newParams(torch.Float32)
		loss := params[0].Tensor.Square().Sum()
		train(optim.NewAdamW(params, 0.1), 0, 1)
		require.ErrorContains(t, torch.Try(func() { loss.Backward() }), "modified by an inplace operation")
	})
}

// Left alone, the mean would stick at the smallest denormal number, which is slow to compute with.
func TestFusedAdamFlushesMomentsThatHaveDecayed(t *testing.T) {
	torch.WithKernels(torch.KernelsTuned, func() {
		w := torch.Ones([]int{3}).SetRequiresGrad(true)
		opt := optim.NewAdamW([]torch.NamedTensor{{Name: "w", Tensor: w}}, 1e-3)
		w.SetGrad(torch.FromSlice([]float32{1, 1e-20, float32(math.NaN())}))
		opt.Step()
		w.SetGrad(torch.FromSlice([]float32{0, 1e-20, 0}))
		for range 1000 {
			opt.Step()
		}
		state, err := opt.State()
		require.NoError(t, err)
		means := torch.ToSlice[float32](state.Tensors["w.exp_avg"])
		assert.Zero(t, means[0])
		assert.InEpsilon(t, 1e-20, means[1], 1e-3)
		assert.True(t, math.IsNaN(float64(means[2])))
		squares := torch.ToSlice[float32](state.Tensors["w.exp_avg_sq"])
		assert.InEpsilon(t, 1e-3*math.Pow(0.999, 1000), squares[0], 1e-3)
		assert.Less(t, squares[1], float32(1e-41), "left alone, it would be 6e-41")
	})
}
