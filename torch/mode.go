package torch

import "github.com/gallop-ml/gallop/internal/native"

var (
	gradMode      = native.NewFunc("mode.grad")
	gradEnabled   = native.NewFunc("mode.grad_enabled")
	inferenceMode = native.NewFunc("mode.inference")
)

// NoGrad runs f without recording operations for autograd.
func NoGrad(f func()) { native.InMode(gradMode, f, false) }

// EnableGrad runs f with recording on, also inside [NoGrad].
func EnableGrad(f func()) { native.InMode(gradMode, f, true) }

// InferenceMode is a faster [NoGrad], whose tensors can never take part in autograd later.
func InferenceMode(f func()) { native.InMode(inferenceMode, f) }

// IsGradEnabled reports whether this goroutine's operations are being recorded.
func IsGradEnabled() bool { return gradEnabled.Call().Bool(0) }
