package optim_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

func TestClippingMatchesPyTorch(t *testing.T) {
	type clip = func([]torch.NamedTensor) *torch.Tensor
	byNorm := func(limit, order float64) clip {
		return func(p []torch.NamedTensor) *torch.Tensor {
			norm := optim.GradNorm(p, order)
			optim.ClipGradsWithNorm(p, limit, norm)
			return norm
		}
	}
	for python, clip := range map[string]clip{
		"clip_grad_norm_(params, 0.7)":            func(p []torch.NamedTensor) *torch.Tensor { return optim.ClipGradNorm(p, 0.7) },
		"clip_grad_norm_(params, 1000)":           byNorm(1000, 2),
		"clip_grad_norm_(params, 3.3, 1)":         byNorm(3.3, 1),
		"clip_grad_norm_(params, 0.3, torch.inf)": byNorm(0.3, math.Inf(1)),
		"clip_grad_value_(params, 0.3)":           func(p []torch.NamedTensor) *torch.Tensor { optim.ClipGradValue(p, 0.3); return nil },
	} {
		for _, dtype := range []torch.DType{torch.Float32, torch.Float64, torch.BFloat16} {
			t.Run(python+"/"+dtype.String(), func(t *testing.T) {
				params := newParams(dtype)
				py := oracle.Run(t, `params = [start[name] for name in names]`, oracle.Vars{"start": dictOf(params), "names": namesOf(params)})
				for step := range 8 {
					grads := setGrads(params, step)
					py.Run(`
						for p, g in zip(params, grads):
							p.grad = g
						norm = eval("nn.utils." + call)`, oracle.Vars{"grads": grads, "call": python})
					oracle.Equal(t, py.Tensor("norm"), clip(params))
					for i, want := range py.Tensors("grads") {
						oracle.Equal(t, want, grads[i])
					}
				}
			})
		}
	}
}

func TestClippingUnusualGradients(t *testing.T) {
	t.Run("none", func(t *testing.T) {
		for _, params := range [][]torch.NamedTensor{nil, newParams(torch.Float64)} {
			oracle.Equal(t, torch.Zeros(nil), optim.ClipGradNorm(params, 1))
			optim.ClipGradValue(params, 1)
		}
	})
	t.Run("mixed dtypes and an empty one", func(t *testing.T) {
		var params []torch.NamedTensor
		for _, grad := range []*torch.Tensor{torch.Full([]int{1}, 3, torch.BFloat16), torch.Zeros([]int{0}), torch.Full(nil, 4, torch.Float32)} {
			params = append(params, torch.NamedTensor{Tensor: grad.ZerosLike()})
			params[len(params)-1].Tensor.SetGrad(grad)
		}
		assert.Equal(t, 4.0, optim.GradNorm(params, math.Inf(1)).Item())
		assert.Equal(t, 5.0, optim.ClipGradNorm(params, 2.5).Item())
		assert.InDelta(t, 2.5, optim.GradNorm(params, 2).Item(), 1e-5)
	})
	t.Run("sparse with a repeated row", func(t *testing.T) {
		sparse, dense := newParams(torch.Float64)[:1], newParams(torch.Float64)[:1]
		backwardSparse(sparse[0].Tensor, 3, 1, 3)
		dense[0].Tensor.SetGrad(sparse[0].Tensor.Grad().ToDense())
		optim.ClipGradValue(sparse, 2)
		optim.ClipGradValue(dense, 2)
		oracle.Close(t, optim.ClipGradNorm(dense, 1), optim.ClipGradNorm(sparse, 1), 1e-13)
		oracle.Close(t, dense[0].Tensor.Grad(), sparse[0].Tensor.Grad(), 1e-13)
	})
}
