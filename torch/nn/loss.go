package nn

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	opCrossEntropy = native.NewOp("aten::cross_entropy_loss")
	opMSE          = native.NewOp("aten::mse_loss")
)

// reduction returns libtorch's code for the option.
func (s *settings) reduction() int {
	return s.oneOf("WithReduction", setting(s, "WithReduction", "mean"), "none", "mean", "sum")
}

func (s *settings) tensor(name string) *torch.Tensor { return setting[*torch.Tensor](s, name, nil) }

// finishPair ends the options of a loss that compares element with element. PyTorch only warns of
// unequal shapes, and broadcasts [n, 1] against [n] into a loss that trains the wrong thing.
func (s *settings) finishPair(input, target *torch.Tensor) {
	s.finish()
	if a, b := input.Shape(), target.Shape(); !slices.Equal(a, b) {
		s.fail("the input has shape %v but the target %v: reshape or expand one to match the other", a, b)
	}
}

// CrossEntropy compares logits of shape [batch, classes, ...] with int64 class indices of shape
// [batch, ...], or with probabilities of the logits' shape. It takes [WithReduction], [WithWeight],
// [WithIgnoreIndex] and [WithLabelSmoothing].
func CrossEntropy(logits, target *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "CrossEntropy", options: options}
	reduction, weight, ignore := s.reduction(), s.tensor("WithWeight"), setting(&s, "WithIgnoreIndex", -100)
	smoothing := s.between(0, 1, "WithLabelSmoothing", setting(&s, "WithLabelSmoothing", 0.0))
	s.finish()
	return call(opCrossEntropy, logits, target, weight, reduction, ignore, smoothing)
}

// MSE is the squared difference of two tensors of one shape. It takes [WithReduction].
func MSE(input, target *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "MSE", options: options}
	reduction := s.reduction()
	s.finishPair(input, target)
	return call(opMSE, input, target, reduction)
}
