package optim_test

import (
	"maps"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

type constructor func([]torch.NamedTensor, float64, ...optim.Option) *optim.Standard

var kernelSets = []torch.KernelSet{torch.KernelsPyTorch, torch.KernelsTuned}

// eachKernelSet runs body as a subtest under both settings, and frees its tensors.
func eachKernelSet(t *testing.T, body func(t *testing.T)) {
	for _, set := range kernelSets {
		t.Run(string(set), func(t *testing.T) {
			torch.WithKernels(set, func() { torch.Scope(func() { body(t) }) })
		})
	}
}

// newParams returns the same parameters each time. Their sizes reach both the vectorised body and
// the tail of a kernel.
func newParams(dtype torch.DType) []torch.NamedTensor {
	source := torch.NewGenerator(torch.CPU, 1)
	draw := func(shape ...int) *torch.Tensor { return torch.Randn(shape, source, dtype).SetRequiresGrad(true) }
	return []torch.NamedTensor{
		{Name: "fc.weight", Tensor: draw(9, 23)},
		{Name: "fc.bias", Tensor: draw(9)},
		{Name: "gain", Tensor: draw()},
		{Name: "head.weight", Tensor: draw(70)},
	}
}

// setGrads gives params the gradients of this step, and returns them. The last parameter has none
// at first and now and then, so its count of steps falls behind.
func setGrads(params []torch.NamedTensor, step int) []*torch.Tensor {
	source := torch.NewGenerator(torch.CPU, uint64(100+step))
	grads := make([]*torch.Tensor, len(params))
	for i, p := range params {
		if i < len(params)-1 || step%3 != 0 {
			grads[i] = torch.Randn(p.Tensor.Shape(), source, p.Tensor.DType())
		}
		p.Tensor.SetGrad(grads[i])
	}
	return grads
}

func train(opt optim.Optimizer, from, to int) {
	for step := from; step < to; step++ {
		setGrads(optim.Parameters(opt), step)
		opt.Step()
	}
}

func dictOf(params []torch.NamedTensor) map[string]*torch.Tensor {
	dict := map[string]*torch.Tensor{}
	for _, p := range params {
		dict[p.Name] = p.Tensor
	}
	return dict
}

func namesOf(params []torch.NamedTensor) (names []string) {
	for _, p := range params {
		names = append(names, p.Name)
	}
	return names
}

func stateOf(t *testing.T, part interface{ State() (torch.State, error) }) torch.State {
	t.Helper()
	state, err := part.State()
	require.NoError(t, err)
	return state
}

// snapshot copies an optimizer's parameters and state.
func snapshot(t *testing.T, opt optim.Optimizer) map[string]*torch.Tensor {
	t.Helper()
	all := dictOf(optim.Parameters(opt))
	maps.Copy(all, stateOf(t, opt).Tensors)
	for key, tensor := range all {
		all[key] = tensor.Detach().Clone()
	}
	return all
}
