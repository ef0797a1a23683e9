package nn

import (
	"math"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

// Gain returns the factor that keeps the variance of a layer which is followed by "linear",
// "sigmoid", "tanh", "relu", "leaky_relu" or "selu". It takes [WithNegativeSlope] (0.01).
func Gain(nonlinearity string, options ...Option) float64 {
	s := settings{of: "Gain", options: options}
	slope := setting(&s, "WithNegativeSlope", 0.01)
	s.finish()
	index := s.oneOf("the nonlinearity", nonlinearity, "linear", "sigmoid", "tanh", "relu", "leaky_relu", "selu")
	return []float64{1, 1, 5.0 / 3, math.Sqrt2, leakyGain(slope), 0.75}[index]
}

// finishInit reads an initialiser's last option, and fills t unseen by autograd.
func (s *settings) finishInit(t *torch.Tensor, fill func(*torch.Generator)) {
	generator := setting[*torch.Generator](s, "WithGenerator", nil)
	s.finish()
	if t.Numel() > 0 && t.Device() != torch.Meta {
		torch.NoGrad(func() { torch.Scope(func() { fill(generator) }) })
	}
}

func (s *settings) gain(fallback float64) float64 {
	return s.between(0, math.Inf(1), "WithGain", setting(s, "WithGain", fallback))
}

func (s *settings) fans(t *torch.Tensor) (in, out float64) {
	shape := t.Shape()
	if len(shape) < 2 {
		s.fail("needs a weight of at least two dimensions, not shape %v", shape)
	}
	field := product(shape[2:])
	return float64(shape[1] * field), float64(shape[0] * field)
}

// InitConstant fills t with one value.
func InitConstant(t *torch.Tensor, value float64) {
	torch.NoGrad(func() { t.FillScalarInPlace(value) })
}

// InitUniform fills t from the uniform distribution. Like every random initialiser, it works in
// place, on parameters too, and takes [WithGenerator].
func InitUniform(t *torch.Tensor, low, high float64, options ...Option) {
	s := settings{of: "InitUniform", options: options}
	s.finishInit(t, func(g *torch.Generator) { t.UniformInPlace(low, high, g) })
}

// InitNormal fills t from the normal distribution.
func InitNormal(t *torch.Tensor, mean, std float64, options ...Option) {
	s := settings{of: "InitNormal", options: options}
	s.finishInit(t, func(g *torch.Generator) { t.NormalInPlace(mean, std, g) })
}

// InitXavierUniform fills a weight uniformly, with variance gain² × 2/(fan in + fan out). It takes
// [WithGain] (1).
func InitXavierUniform(t *torch.Tensor, options ...Option) {
	s := settings{of: "InitXavierUniform", options: options}
	s.finishUniform(t, s.xavier(t))
}

// InitXavierNormal is [InitXavierUniform] with the normal distribution.
func InitXavierNormal(t *torch.Tensor, options ...Option) {
	s := settings{of: "InitXavierNormal", options: options}
	s.finishNormal(t, s.xavier(t))
}

// InitKaimingUniform fills a weight uniformly, with variance gain²/fan in. It takes [WithGain]
// (√2, which suits ReLU) and [WithFanOut].
func InitKaimingUniform(t *torch.Tensor, options ...Option) {
	s := settings{of: "InitKaimingUniform", options: options}
	s.finishUniform(t, s.kaiming(t))
}

// InitKaimingNormal is [InitKaimingUniform] with the normal distribution.
func InitKaimingNormal(t *torch.Tensor, options ...Option) {
	s := settings{of: "InitKaimingNormal", options: options}
	s.finishNormal(t, s.kaiming(t))
}

func (s *settings) xavier(t *torch.Tensor) (std float64) {
	in, out := s.fans(t)
	return s.gain(1) * math.Sqrt(2/(in+out))
}

func (s *settings) kaiming(t *torch.Tensor) (std float64) {
	fan, out := s.fans(t)
	if setting(s, "WithFanOut", false) {
		fan = out
	}
	return s.gain(math.Sqrt2) / math.Sqrt(fan)
}

func (s *settings) finishUniform(t *torch.Tensor, std float64) {
	bound := math.Sqrt(3) * std
	s.finishInit(t, func(g *torch.Generator) { t.UniformInPlace(-bound, bound, g) })
}

func (s *settings) finishNormal(t *torch.Tensor, std float64) {
	s.finishInit(t, func(g *torch.Generator) { t.NormalInPlace(0, std, g) })
}

// InitOrthogonal fills a weight, flattened after its first dimension, with orthonormal rows or
// columns. It takes [WithGain] (1).
func InitOrthogonal(t *torch.Tensor, options ...Option) {
	s := settings{of: "InitOrthogonal", options: options}
	fan, _ := s.fans(t)
	rows, columns, gain := t.Size(0), int(fan), s.gain(1)
	s.finishInit(t, func(g *torch.Generator) {
		tall := func(x *torch.Tensor) *torch.Tensor {
			if rows < columns {
				return x.T()
			}
			return x
		}
		q, r := aten.LinalgQR(tall(torch.Empty([]int{rows, columns}, t.DType(), t.Device()).NormalInPlace(0, 1, g)))
		q.MulInPlace(aten.Diag(r).Sign())
		t.CopyInPlace(tall(q).Reshape(t.Shape()...)).MulScalarInPlace(gain)
	})
}

// InitTruncatedNormal fills t from the part of a normal distribution that lies from low to high.
func InitTruncatedNormal(t *torch.Tensor, mean, std, low, high float64, options ...Option) {
	s := settings{of: "InitTruncatedNormal", options: options}
	s.positive("the standard deviation", std)
	if !(low < high) || math.IsNaN(mean-mean) {
		s.fail("needs a finite mean and low < high, not %v, %v and %v", mean, low, high)
	}
	cdf := func(x float64) float64 { return (1 + math.Erf((x-mean)/std/math.Sqrt2)) / 2 }
	s.finishInit(t, func(g *torch.Generator) {
		// Each proposal returns candidates, and which of them it rejects.
		propose := func() (candidates, rejected *torch.Tensor) {
			x := t.EmptyLike().NormalInPlace(mean, std, g)
			bounds := torch.ToSlice[float64](torch.FromSlice([]float64{low, high}).To(t.DType()))
			return x, x.LtScalar(bounds[0]).LogicalOr(x.GtScalar(bounds[1]))
		}
		if cdf(high)-cdf(low) <= 0.3 { // too few normal draws would fall inside
			peak := (max(low, min(mean, high)) - mean) / std
			propose = func() (candidates, rejected *torch.Tensor) {
				x := t.EmptyLike().UniformInPlace(low, high, g)
				logDensity := x.SubScalar(mean).DivScalar(std).PowScalar(2).MulScalarInPlace(-0.5).SubScalar(-0.5 * (peak * peak))
				return x, t.EmptyLike().UniformInPlace(0, 1, g).Log().Gt(logDensity)
			}
		}
		values, pending := propose()
		for round := 0; pending.Any().Item() != 0; round++ {
			if round == maxRejections {
				s.fail("%v to %v holds too little of a normal distribution with mean %v and deviation %v to draw from", low, high, mean, std)
			}
			torch.Scope(func() {
				candidates, rejected := propose()
				values.CopyInPlace(torch.Where(pending, candidates, values))
				pending.CopyInPlace(pending.LogicalAnd(rejected))
			})
		}
		t.CopyInPlace(values)
	})
}

// maxRejections ends a search that would otherwise look like a hang.
const maxRejections = 20_000
