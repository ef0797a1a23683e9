package nn_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/solo"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

func compareLinearCrossEntropy(t *testing.T, device torch.Device) {
	for _, reduction := range []string{"mean", "sum", "none"} {
		for _, size := range []int{1, 4, 512} {
			for precision, tolerance := range map[amp.Precision]float64{amp.Float32: 1e-5, amp.BFloat16: 4e-2} {
				layer, x := nn.NewLinear(8, 11), torch.Randn([]int{3, 7, 8})
				target := torch.Randint(11, []int{3, 7})
				target.SetIndex(3, 1)
				py := oracle.Run(t, `
					x.requires_grad_()
					with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
						loss = F.cross_entropy(F.linear(x, w, b).transpose(1, 2), target, ignore_index=3, label_smoothing=0.1, reduction=reduction)
					loss.sum().backward()`,
					oracle.Vars{"x": x, "w": layer.Weight, "b": layer.Bias, "target": target, "reduction": reduction, "mixed": precision != amp.Float32})
				nn.To(layer, device)
				x = x.To(device).Detach().SetRequiresGrad(true)
				var loss *torch.Tensor
				amp.Autocast(device, precision, func() {
					loss = nn.LinearCrossEntropy(layer, x, target.To(device), nn.WithChunkSize(size), nn.WithIgnoreIndex(3), nn.WithLabelSmoothing(0.1), nn.WithReduction(reduction))
				})
				loss.Sum().Backward()
				for name, got := range map[string]*torch.Tensor{"loss": loss, "x.grad": x.Grad(), "w.grad": layer.Weight.Grad(), "b.grad": layer.Bias.Grad()} {
					oracle.Close(t, py.Tensor(name), got, tolerance, fmt.Sprint(name, reduction, size, precision))
				}
			}
		}
	}

	// With no target the layer still gets a gradient, for which other ranks may be waiting.
	layer := nn.NewLinear(8, 11, nn.WithDevice(device))
	loss := nn.LinearCrossEntropy(layer, torch.Randn([]int{5, 8}, device), torch.Full([]int{5}, -100, torch.Int64, device))
	loss.Backward()
	assert.Zero(t, loss.Item())
	oracle.Close(t, torch.Zeros([]int{11, 8}), layer.Weight.Grad(), 0)
}

func TestLinearCrossEntropyMatchesPyTorch(t *testing.T) { compareLinearCrossEntropy(t, torch.CPU) }

func TestGPULinearCrossEntropyMatchesPyTorch(t *testing.T) {
	compareLinearCrossEntropy(t, gpu.Need(t, 1))
}

func TestLinearCrossEntropyNeverHoldsAllTheLogits(t *testing.T) {
	if !solo.Process(t) {
		return
	}
	const rows, classes, logitsMiB = 16384, 8192, 512
	layer, x, target := nn.NewLinear(16, classes), torch.Randn([]int{rows, 16}).SetRequiresGrad(true), torch.Randint(classes, []int{rows})
	before := solo.PeakMiB(t)
	nn.LinearCrossEntropy(layer, x, target).Backward()
	chunked := solo.PeakMiB(t) - before
	nn.CrossEntropy(layer.Forward(x), target).Backward()
	t.Logf("the logits are %d MiB; the peak grew by %d MiB, and with CrossEntropy by %d", logitsMiB, chunked, solo.PeakMiB(t)-before)
	assert.Less(t, chunked, logitsMiB/4)
}
