package lora

import (
	"maps"
	"slices"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// batchCounts is how many batches each batch norm of a model has seen, by its path. Freezing does not stop a batch
// norm's running statistics, so an adapter may come to depend on values that its base does not have.
type batchCounts map[string]float64

func countBatches(model any) batchCounts {
	counts := batchCounts{}
	for path, module := range nn.Modules(model) {
		if norm, ok := module.(*nn.BatchNorm); ok && norm.NumBatchesTracked != nil {
			counts[path] = norm.NumBatchesTracked.Item()
		}
	}
	return counts
}

// unsaved returns the batch norms whose statistics have moved since the count, and are not among the saved tensors.
func (before batchCounts) unsaved(model any, saved map[string]*torch.Tensor) []string {
	now := countBatches(model)
	maps.DeleteFunc(now, func(path string, count float64) bool {
		return count == before[path] || saved[keyPrefix+path+".running_mean"] != nil
	})
	return slices.Sorted(maps.Keys(now))
}
