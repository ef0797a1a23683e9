package nn_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/nn"
)

// testedDevice is where compareAll computes.
var testedDevice = torch.CPU

// The same comparisons as on the CPU find each tensor that a layer makes on the wrong device.
func TestGPULayersMatchPyTorch(t *testing.T) {
	testedDevice = gpu.Need(t, 1)
	defer func() { testedDevice = torch.CPU }()
	restore, err := cuda.Configure(cuda.Config{TF32: cuda.TF32Nowhere})
	require.NoError(t, err)
	defer restore()
	for _, compare := range []func(*testing.T){
		TestLinearAndConvolutionsMatchPyTorch,
		TestNormalisationsMatchPyTorch,
		TestEmbeddingsMatchPyTorch,
		TestPoolingAndDropoutMatchPyTorch,
		TestActivationsMatchPyTorch,
		TestSequentialMatchesPyTorch,
		TestAttentionMatchesPyTorch,
		TestTransformersMatchPyTorch,
		TestRecurrentLayersMatchPyTorch,
		TestLossesMatchPyTorch,
	} {
		compare(t)
	}
}

// runOnGPU compares with PyTorch on the CPU, so only what no dropout mask decides.
func (c comparison) runOnGPU(t *testing.T) {
	py := oracle.Run(t, prelude, nil)
	py.Run(fmt.Sprintf("torch.manual_seed(1)\nx = [%s]\nm = %s", c.inputs, c.module), nil)
	py.Run("for t in m.parameters(): t.data += torch.randn_like(t) / 8", nil)
	model := c.build()
	nn.To(model, testedDevice)
	require.NoError(t, nn.LoadStateDict(model, py.Dict("m.state_dict()")))
	var needGrad []bool
	py.Decode("[t.requires_grad for t in x]", &needGrad)
	x := py.Tensors("x")
	for i := range x {
		x[i] = x[i].To(testedDevice).SetRequiresGrad(needGrad[i])
	}
	tolerance := 2e-4
	if strings.Contains(c.module+c.inputs, "bf16") {
		tolerance = 0.05
	}
	same := func(want, got map[string]*torch.Tensor) {
		for key, tensor := range got {
			if tensor != nil {
				require.Equal(t, testedDevice, tensor.Device(), key)
				oracle.Close(t, want[key], tensor, tolerance, key)
			}
		}
	}

	nn.Eval(model)
	outputs := map[string]*torch.Tensor{}
	for i, y := range c.forward(model, x) {
		outputs[fmt.Sprint("output ", i)] = y
	}
	py.Run("results = step(m, x, lambda: "+c.call+", False)", nil)
	generator := torch.DefaultGenerator(testedDevice)
	if !strings.Contains(c.call, "dropout") { // a function has no evaluation mode
		same(py.Dict("results"), outputs)
	}

	torch.ManualSeed(5)
	unused := generator.State()
	got := c.step(model, x, true)
	delete(got, "generator")
	if slices.Equal(unused, generator.State()) {
		py.Run("results = step(m, x, lambda: "+c.call+", True)", nil)
		same(py.Dict("results"), got)
	}
}

// With dropout, the layers run one at a time. A rate too small to drop anything shows that they add up.
func TestGPURecurrentDropout(t *testing.T) {
	device := gpu.Need(t, 1)
	x := torch.Randn([]int{5, 3, 4}).To(device).SetRequiresGrad(true)
	build := func(dropout float64) *nn.LSTM {
		torch.ManualSeed(1)
		m := nn.NewLSTM(4, 4, nn.WithLayers(3), nn.WithBidirectional(true), nn.WithProjection(2), nn.WithDropout(dropout))
		nn.To(m, device)
		return m
	}
	for _, lengths := range []nn.Option{{}, nn.WithLengths([]int{2, 5, 4})} {
		want := list(build(0).Forward(x, nil, nil, lengths))
		for i, got := range list(build(1e-12).Forward(x, nil, nil, lengths)) {
			oracle.Close(t, want[i], got, 1e-3)
		}
	}

	gradient := func(twice func(block func(*torch.Tensor) *torch.Tensor) *torch.Tensor) *torch.Tensor {
		m := build(0.5)
		y := twice(func(x *torch.Tensor) *torch.Tensor { return list(m.Forward(x, nil, nil))[0] })
		return torch.Grad(list(y.Sum()), list(x))[0]
	}
	plain := gradient(func(block func(*torch.Tensor) *torch.Tensor) *torch.Tensor { return block(block(x)) })
	recomputed := gradient(func(block func(*torch.Tensor) *torch.Tensor) *torch.Tensor {
		return torch.Checkpoint(block, torch.Checkpoint(block, x))
	})
	oracle.Close(t, plain, recomputed, 1e-7)
}
