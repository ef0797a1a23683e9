package nn

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

var (
	opWeightNorm    = native.NewOp("aten::_weight_norm")
	opNormExceptDim = native.NewOp("aten::norm_except_dim")
)

// WeightNorm trains a weight as a length and a direction, which are saved as original0 and original1.
// There is one length for each index of dimension dim, which is 0 for a Linear or a convolution, or with
// -1 one for the whole. It is PyTorch's parametrizations.weight_norm. See [Parametrize].
func WeightNorm(weight **torch.Tensor, dim int) { Parametrize(weight, weightNorm{dim}) }

type weightNorm struct{ dim int }

func (w weightNorm) Invert(weight *torch.Tensor) []*torch.Tensor {
	return []*torch.Tensor{call(opNormExceptDim, weight, 2, w.dim), weight}
}

func (w weightNorm) Compute(originals []*torch.Tensor) *torch.Tensor {
	return call(opWeightNorm, originals[1], originals[0], w.dim)
}

// SpectralNorm divides a weight by its largest singular value, as a matrix whose rows are dimension dim.
// That is 0, or 1 for a transposed convolution. Each use in training mode improves the estimate by one
// power iteration. It is PyTorch's parametrizations.spectral_norm, and takes [WithEps] (1e-12). See
// [Parametrize].
func SpectralNorm(weight **torch.Tensor, dim int, options ...Option) {
	s := settings{of: "SpectralNorm", options: options}
	norm := &spectralNorm{dim: dim, eps: setting(&s, "WithEps", 1e-12)}
	s.finish()
	if weight == nil || *weight == nil || (*weight).Dim() < 2 || dim < 0 || dim >= (*weight).Dim() {
		s.fail("needs a weight of at least two dimensions, of which dim is one")
	}
	const firstIterations = 15
	torch.NoGrad(func() {
		torch.Scope(func() {
			matrix := norm.matrix(*weight)
			draw := func(size int) *torch.Tensor {
				return NewBuffer(norm.unit(torch.Empty([]int{size}, matrix.DType(), matrix.Device()).NormalInPlace(0, 1)))
			}
			norm.U = draw(matrix.Size(0))
			norm.V = draw(matrix.Size(1))
			norm.iterate(matrix, firstIterations)
		})
	})
	Parametrize(weight, norm)
}

type spectralNorm struct {
	Mode
	U *torch.Tensor `nn:"_u,buffer"`
	V *torch.Tensor `nn:"_v,buffer"`

	dim    int
	eps    float64
	repeat bool // a recomputation must find the vectors as the first run left them
}

func (s *spectralNorm) matrix(weight *torch.Tensor) *torch.Tensor {
	order := []int{s.dim}
	for d := range weight.Dim() {
		if d != s.dim {
			order = append(order, d)
		}
	}
	return weight.Permute(order...).Flatten(1)
}

func (s *spectralNorm) unit(x *torch.Tensor) *torch.Tensor {
	return x.Div(aten.ClampMin(x.LinalgVectorNorm(), s.eps))
}

func (s *spectralNorm) iterate(matrix *torch.Tensor, times int) {
	for range times {
		s.U.CopyInPlace(s.unit(aten.Mv(matrix, s.V)))
		s.V.CopyInPlace(s.unit(aten.Mv(matrix.T(), s.U)))
	}
}

func (s *spectralNorm) Compute(originals []*torch.Tensor) *torch.Tensor {
	matrix := s.matrix(originals[0])
	if s.Training() && !s.repeat {
		torch.NoGrad(func() { s.iterate(matrix, 1) })
	}
	// Copies, since the next use changes the vectors before this one's backward pass.
	return originals[0].Div(s.U.Clone().Dot(aten.Mv(matrix, s.V.Clone())))
}
