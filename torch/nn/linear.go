package nn

import (
	"math"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Linear computes x·Weightᵀ + Bias over the last dimension.
type Linear struct {
	Hooks
	Weight *torch.Tensor // [out, in]
	Bias   *torch.Tensor // [out], or nil
}

// NewLinear returns a layer from in features to out. It takes [WithBias].
func NewLinear(in, out int, options ...Option) *Linear {
	s := settings{of: "NewLinear", options: options}
	bias, f := setting(&s, "WithBias", true), s.factory()
	s.finish()
	s.atLeast(1, "the number of features", in, out)
	l := &Linear{}
	l.Weight, l.Bias = f.weightAndBias([]int{out, in}, out, bias)
	return l
}

// weightAndBias draws as PyTorch's Linear and convolutions do. The weight's bound is 1/√fan too,
// but for the rounding of its longer formula.
func (f factory) weightAndBias(shape []int, out int, hasBias bool) (weight, bias *torch.Tensor) {
	fan := float64(product(shape[1:]))
	weight = f.uniform(math.Sqrt(3)*(leakyGain(math.Sqrt(5))/math.Sqrt(fan)), shape...)
	if hasBias {
		bias = f.uniform(1/math.Sqrt(fan), out)
	}
	return weight, bias
}

// leakyGain converts its product so that no compiler fuses it with the sum.
func leakyGain(slope float64) float64 { return math.Sqrt(2 / (1 + float64(slope*slope))) }

func product(sizes []int) int {
	count := 1
	for _, size := range sizes {
		count *= size
	}
	return count
}

// Forward maps [..., in] to [..., out].
func (l *Linear) Forward(x *torch.Tensor) *torch.Tensor {
	return runLayer(l, (*Linear).forward, x)
}

func (l *Linear) forward(x *torch.Tensor) *torch.Tensor {
	return linear(x, l.Weight, l.Bias)
}

var opLinear = native.NewOp("aten::linear")

func linear(x, weight, bias *torch.Tensor) *torch.Tensor { return call(opLinear, x, weight, bias) }
