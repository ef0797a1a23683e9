package optim

import (
	"github.com/gallop-ml/gallop/internal/clipguard"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	gradientsNorm  = native.NewFunc("gradients.norm")
	gradientsClip  = native.NewFunc("gradients.clip")
	gradientsClamp = native.NewFunc("gradients.clamp")
)

// ClipGradNorm scales the gradients down so that their joint Euclidean norm is at most limit, and
// returns the norm that they had. It is [GradNorm] and then [ClipGradsWithNorm]. It refuses the
// parameters of a sharded optimizer, whose norm takes all ranks: use the Accelerator's method.
func ClipGradNorm(params []torch.NamedTensor, limit float64) *torch.Tensor {
	checkLimit(limit)
	clipguard.Check("ClipGradNorm", params)
	norm := (*torch.Tensor)(gradientsNorm.Call(tensorsOf(params), 2.0).Tensor(0))
	gradientsClip.Call(tensorsOf(params), limit, norm)
	return norm
}

// GradNorm returns the norm of all the gradients as one vector, in their dtype and on the first
// parameter's device. The order is 2 for the Euclidean norm, and math.Inf(1) for the largest
// magnitude. With no gradients it is a float32 zero. It does not wait for the device.
func GradNorm(params []torch.NamedTensor, order float64) *torch.Tensor {
	if !(order > 0) {
		native.Fail("GradNorm: the order is %v, but must be above 0", order)
	}
	clipguard.Check("GradNorm", params)
	return (*torch.Tensor)(gradientsNorm.Call(tensorsOf(params), order).Tensor(0))
}

// ClipGradsWithNorm multiplies the gradients by limit / norm if that is below 1. The norm may cover
// more than these gradients, such as all ranks' shards. It does not wait for the device.
func ClipGradsWithNorm(params []torch.NamedTensor, limit float64, norm *torch.Tensor) {
	checkLimit(limit)
	clipguard.Check("ClipGradsWithNorm", params)
	gradientsClip.Call(tensorsOf(params), limit, norm)
}

// ClipGradValue clamps each element of the gradients to [-limit, limit].
func ClipGradValue(params []torch.NamedTensor, limit float64) {
	checkLimit(limit)
	clipguard.Check("ClipGradValue", params)
	gradientsClamp.Call(tensorsOf(params), limit)
}

func checkLimit(limit float64) {
	if !(limit > 0) {
		native.Fail("clipping gradients: the limit is %v, but must be above 0", limit)
	}
}
