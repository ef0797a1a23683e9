package amp

import (
	"math"

	"github.com/gallop-ml/gallop/internal/private"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

// StepIfFinite steps opt unless norm, a tensor of one element such as the gradient norm, is NaN or
// infinite. It is for the precisions that have no [GradScaler] to skip a bad batch.
//
// If norm is on a GPU and opt is an *[optim.Standard], the GPU decides, and the host does not wait.
// A parameter that no fused kernel takes is then stepped in any case, and on a skip gets its old values
// and state back, though its count of steps does go up. It panics as opt.Step does.
func StepIfFinite(opt optim.Optimizer, norm *torch.Tensor) Outcome {
	// Not an interface: a type that embeds Standard would lose its own Step.
	if standard, ok := opt.(*optim.Standard); ok && norm.Device().Type() == "cuda" {
		skip := torch.Tidy(func() *torch.Tensor { return norm.Reshape().Abs().LtScalar(math.Inf(1)).LogicalNot() })
		private.StepOrUndo(standard, skip)
		return Outcome{overflow: skip.Keep()}
	}
	if value := norm.Item(); math.IsNaN(value) || math.IsInf(value, 0) {
		return Outcome{skipped: true}
	}
	opt.Step()
	return Outcome{}
}
