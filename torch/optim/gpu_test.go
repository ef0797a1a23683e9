package optim_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

// Half-way, the state moves to a new optimizer through the CPU, as it does in a resumed run.
func TestGPUOptimizersMatchPyTorch(t *testing.T) {
	device := gpu.Need(t, 1)
	for _, c := range optimizerCases {
		t.Run(c.name(), func(t *testing.T) {
			start := newParams(torch.Float32)
			var grads [][]*torch.Tensor
			for step := range 10 {
				grads = append(grads, setGrads(start, step))
			}
			want := oracle.Run(t, trainInPyTorch, oracle.Vars{
				"start": dictOf(start), "names": namesOf(start), "grads": grads, "kind": c.class, "arguments": c.arguments,
			}).Dict("result")

			eachKernelSet(t, func(t *testing.T) {
				params := newParams(torch.Float32)
				for i, p := range params {
					params[i].Tensor = p.Tensor.Detach().To(device).SetRequiresGrad(true)
				}
				opt := c.build(params)
				for step := range grads {
					for i, grad := range grads[step] {
						if grad != nil {
							grad = grad.To(device)
						}
						params[i].Tensor.SetGrad(grad)
					}
					opt.Step()
					if step == len(grads)/2 {
						state := stateOf(t, opt)
						for key, tensor := range state.Tensors {
							state.Tensors[key] = tensor.To(torch.CPU)
						}
						opt = c.build(params)
						require.NoError(t, opt.LoadState(state))
					}
				}
				oracle.CloseDicts(t, want, snapshot(t, opt), 1e-5)
			})
		})
	}
}
