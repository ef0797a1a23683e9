package audio

import (
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// inFullPrecision calls f on a sound in float32 or float64, with autocast off, and frees its temporaries. In 16 bits
// the power of a loud band overflows, a quiet one is lost, and the CPU has no FFT.
func inFullPrecision(name string, x *torch.Tensor, f func(x *torch.Tensor) *torch.Tensor) *torch.Tensor {
	if !x.DType().IsFloatingPoint() || x.Dim() == 0 {
		native.Fail("audio: %s got %s of shape %v: give floating-point samples, with time as the last dimension", name, x.DType(), x.Shape())
	}
	return torch.Tidy(func() (y *torch.Tensor) {
		if x.DType() != torch.Float64 {
			x = x.To(torch.Float32)
		}
		amp.Autocast(x.Device(), amp.Float32, func() { y = f(x) })
		return y
	})
}

// rowsOf merges all but the last so many dimensions of x into one, and returns those that it merged.
func rowsOf(x *torch.Tensor, kept int) (rows *torch.Tensor, leading []int) {
	shape, count := x.Shape(), 1
	leading = shape[:len(shape)-kept]
	for _, size := range leading {
		count *= size
	}
	return x.Reshape(append([]int{count}, shape[len(leading):]...)...), leading
}
