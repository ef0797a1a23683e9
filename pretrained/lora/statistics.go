package lora

import (
	"strings"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// runningMeans are copies of those of a model's norms, by their keys. Freezing does not stop a norm's running
// statistics, so an adapter may come to depend on values that its base does not have.
type runningMeans map[string]*torch.Tensor

func runningMeansOf(model any) runningMeans {
	means := runningMeans{}
	for _, buffer := range nn.Buffers(model) {
		if strings.HasSuffix(buffer.Name, "running_mean") {
			means[buffer.Name] = buffer.Tensor.Clone().To(torch.CPU).Keep()
		}
	}
	return means
}

// moved returns the keys of those that the model has changed, and that are not among the saved tensors.
func (before runningMeans) moved(model any, saved map[string]*torch.Tensor) (keys []string) {
	torch.Scope(func() {
		for _, now := range nn.Buffers(model) {
			old := before[now.Name]
			if old != nil && saved[keyPrefix+now.Name] == nil && !old.To(now.Tensor.Device(), now.Tensor.DType()).Equal(now.Tensor) {
				keys = append(keys, now.Name)
			}
		}
	})
	return keys
}
