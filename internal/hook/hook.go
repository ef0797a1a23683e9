// Package hook lets Gallop's own packages replace the arithmetic of a layer that a user's struct
// already holds, without that becoming part of package nn's API.
//
//	for _, module := range nn.Modules(model) {
//		if layer, ok := module.(*nn.Linear); ok {
//			hook.SetLinear(layer, float8Linear)
//		}
//	}
//
// A hook returns a new handle, and frees its own temporaries but none of its arguments.
package hook

import "github.com/gallop-ml/gallop/torch"

// Linear computes a Linear layer's output. The bias may be nil.
type Linear func(x, weight, bias *torch.Tensor) *torch.Tensor

// BatchNorm computes a BatchNorm layer's output in training mode, and updates the running
// statistics in place. Evaluation never calls it. The layer has checked that x has at least two
// dimensions, the second being its channels, and has counted the batch; momentum is the factor for
// this batch. Any tensor but x may be nil.
type BatchNorm func(x, weight, bias, runningMean, runningVar *torch.Tensor, momentum, eps float64) *torch.Tensor

// Package nn fills these in. A nil hook restores a layer's own arithmetic.
var (
	// SetLinear sets the hook of an *nn.Linear.
	SetLinear func(layer any, hook Linear)
	// SetBatchNorm sets the hook of an *nn.BatchNorm.
	SetBatchNorm func(layer any, hook BatchNorm)
)
