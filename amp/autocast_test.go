package amp_test

import (
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

func under[T any](precision amp.Precision, f func() T) (result T) {
	amp.Autocast(torch.CPU, precision, func() { result = f() })
	return result
}

func call(operator string, args ...any) *torch.Tensor {
	return torch.Call(operator, args...)[0].(*torch.Tensor)
}

func TestAutocastMatchesPyTorch(t *testing.T) {
	x, w := torch.Randn([]int{4, 8}), torch.Randn([]int{8, 8}).SetRequiresGrad(true)
	labels := torch.FromSlice([]int{1, 0, 7, 3})
	linear := func() *torch.Tensor { return call("linear", x, w) }
	for python, f := range map[string]func() *torch.Tensor{
		"F.linear(x, w)":          linear,
		"x @ w":                   func() *torch.Tensor { return x.MatMul(w) },
		"x.double() @ w.double()": func() *torch.Tensor { return x.To(torch.Float64).MatMul(w.To(torch.Float64)) },
		"x.exp()":                 func() *torch.Tensor { return x.Exp() },
		"F.conv1d(x.view(1, 4, 8), w.view(8, 4, 2))":      func() *torch.Tensor { return call("conv1d", x.View(1, 4, 8), w.View(8, 4, 2)) },
		"F.linear(x, w) + x":                              func() *torch.Tensor { return linear().Add(x) },
		"F.linear(x, w).softmax(1)":                       func() *torch.Tensor { return linear().Softmax(1) },
		"F.linear(x, w).sum()":                            func() *torch.Tensor { return linear().Sum() },
		"F.layer_norm(F.linear(x, w), [8])":               func() *torch.Tensor { return call("layer_norm", linear(), []int{8}) },
		"F.mse_loss(F.linear(x, w), x)":                   func() *torch.Tensor { return nn.MSE(linear(), x) },
		"F.cross_entropy(F.linear(x, w), labels)":         func() *torch.Tensor { return nn.CrossEntropy(linear(), labels) },
		"torch.cat([F.linear(x, w), x])":                  func() *torch.Tensor { return torch.Cat([]*torch.Tensor{linear(), x}, 0) },
		"torch.autograd.grad(F.linear(x, w).sum(), w)[0]": func() *torch.Tensor { return torch.Grad([]*torch.Tensor{linear().Sum()}, []*torch.Tensor{w})[0] },
	} {
		for precision, dtype := range map[amp.Precision]torch.DType{amp.BFloat16: torch.BFloat16, amp.Float16: torch.Float16, amp.Float8: torch.BFloat16} {
			t.Run(python+"/"+precision.String(), func(t *testing.T) {
				want := oracle.Run(t, `
					with torch.autocast("cpu", dtype):
						y = eval(source)`, oracle.Vars{"x": x, "w": w, "labels": labels, "dtype": dtype, "source": python}).Tensor("y")
				torch.WithKernels(torch.KernelsPyTorch, func() { oracle.Equal(t, want, under(precision, f)) })
			})
		}
	}
}

func TestAutocastNestsAndRestores(t *testing.T) {
	layer, x := nn.NewLinear(4, 4), torch.Ones([]int{2, 4})
	dtype := func() torch.DType { return layer.Forward(x).DType() }
	for outer := range amp.Float8 {
		amp.Autocast(torch.CPU, outer, func() {
			for inner := range amp.Float8 {
				assert.Equal(t, outer.DType(), dtype())
				assert.Equal(t, inner.DType(), under(inner, dtype))
				assert.Panics(t, func() { amp.Autocast(torch.CPU, inner, func() { panic("stop") }) })
			}
			amp.Autocast(torch.CUDA(0), amp.Float16, func() { assert.Equal(t, outer.DType(), dtype(), "another device's mode") })
		})
		assert.Equal(t, torch.Float32, dtype())
	}
}

func TestOneScopeSeesEveryUpdate(t *testing.T) {
	for _, precision := range []amp.Precision{amp.BFloat16, amp.Float16, amp.Float8} {
		layer, x := nn.NewLinear(4, 4), torch.Ones([]int{2, 4})
		require.NoError(t, amp.ConvertToFloat8(layer))
		opt := optim.NewSGD(nn.Parameters(layer), 0.5)
		amp.Autocast(torch.CPU, precision, func() {
			torch.NoGrad(func() { layer.Forward(x) })
			before := layer.Forward(x)
			before.Sum().Backward()
			require.NotNil(t, layer.Weight.Grad())
			require.NotNil(t, layer.Bias.Grad())
			opt.Step() // lowers four weights and a bias by 1 each
			oracle.Close(t, before.SubScalar(5), layer.Forward(x), 0.05, precision)
		})
	}
}

func TestModesDoNotLeakBetweenGoroutines(t *testing.T) {
	shared, x := nn.NewLinear(4, 4), torch.Ones([]int{2, 4})
	type mode struct {
		enter    func(func())
		dtype    torch.DType
		recorded bool
	}
	modes := []mode{
		{torch.NoGrad, torch.Float32, false},
		{func(f func()) { amp.Autocast(torch.CPU, amp.BFloat16, f) }, torch.BFloat16, true},
		{func(f func()) { amp.Autocast(torch.CPU, amp.Float16, f) }, torch.Float16, true},
		{func(f func()) { f() }, torch.Float32, true},
	}
	expect := func(m mode) {
		time.Sleep(100 * time.Microsecond)
		runtime.Gosched()
		y := shared.Forward(x)
		assert.Equal(t, m.dtype, y.DType())
		assert.Equal(t, m.recorded, y.RequiresGrad())
	}
	var workers sync.WaitGroup
	for worker := range 8 {
		workers.Go(func() {
			own := nn.NewLinear(4, 4)
			opt := optim.NewAdamW(nn.Parameters(own), 0.1)
			for round := range 6 * len(modes) {
				m, fails := modes[(worker+round)%len(modes)], round/len(modes) == 2
				err := torch.Try(func() {
					m.enter(func() {
						expect(m)
						if fails {
							x.Reshape(1000 + worker)
						}
						if m.recorded {
							optim.ZeroGrad(opt)
							own.Forward(x).Sum().Backward()
							opt.Step()
						}
						expect(m)
					})
				})
				if fails {
					assert.ErrorContains(t, err, "[100"+string(rune('0'+worker))+"]")
				} else {
					assert.NoError(t, err)
				}
				expect(modes[3])
			}
		})
	}
	workers.Wait()
}

func TestCheckpointReplaysThePrecision(t *testing.T) {
	for precision := range amp.Float8 + 1 {
		t.Run(precision.String(), func(t *testing.T) {
			train := func(checkpoint bool) map[string]*torch.Tensor {
				torch.ManualSeed(1)
				model, x := nn.NewSequential(nn.NewLinear(8, 8), nn.NewTanh(), nn.NewLinear(8, 8)), torch.Randn([]int{4, 8})
				require.NoError(t, amp.ConvertToFloat8(model))
				opt := optim.NewSGD(nn.Parameters(model), 0.1)
				for range 3 {
					optim.ZeroGrad(opt)
					under(precision, func() *torch.Tensor {
						if checkpoint {
							return torch.Checkpoint(model.Forward, x)
						}
						return model.Forward(x)
					}).Square().Sum().Backward()
					opt.Step()
				}
				return nn.StateDict(model)
			}
			oracle.EqualDicts(t, train(false), train(true))
		})
	}
}
