package nn

import (
	"math"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	opCrossEntropy    = native.NewOp("aten::cross_entropy_loss")
	opNLL             = native.NewOp("aten::nll_loss_nd")
	opMSE             = native.NewOp("aten::mse_loss")
	opL1              = native.NewOp("aten::l1_loss")
	opSmoothL1        = native.NewOp("aten::smooth_l1_loss")
	opHuber           = native.NewOp("aten::huber_loss")
	opBCE             = native.NewOp("aten::binary_cross_entropy")
	opBCEWithLogits   = native.NewOp("aten::binary_cross_entropy_with_logits")
	opKLDiv           = native.NewOp("aten::kl_div")
	opCosineEmbedding = native.NewOp("aten::cosine_embedding_loss")
	opMarginRanking   = native.NewOp("aten::margin_ranking_loss")
	opTripletMargin   = native.NewOp("aten::triplet_margin_loss")
	opCTC             = native.NewOp("aten::ctc_loss.IntList")
)

// libtorch's codes for the reductions.
const (
	reduceNone = 0
	reduceSum  = 2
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

// NLL is [CrossEntropy] for log-probabilities and class indices. It takes [WithReduction],
// [WithWeight] and [WithIgnoreIndex].
func NLL(logProbs, target *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "NLL", options: options}
	reduction, weight, ignore := s.reduction(), s.tensor("WithWeight"), setting(&s, "WithIgnoreIndex", -100)
	s.finish()
	return call(opNLL, logProbs, target, weight, reduction, ignore)
}

// MSE is the squared difference of two tensors of one shape. It takes [WithReduction].
func MSE(input, target *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "MSE", options: options}
	reduction := s.reduction()
	s.finishPair(input, target)
	return call(opMSE, input, target, reduction)
}

// L1 is the absolute difference of two tensors of one shape. It takes [WithReduction].
func L1(input, target *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "L1", options: options}
	reduction := s.reduction()
	s.finishPair(input, target)
	return call(opL1, input, target, reduction)
}

// Huber is half of [MSE] for small errors, and linear for large ones. It takes [WithReduction] and
// [WithThreshold].
func Huber(input, target *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "Huber", options: options}
	reduction, delta := s.reduction(), s.positive("WithThreshold", setting(&s, "WithThreshold", 1.0))
	s.finishPair(input, target)
	return call(opHuber, input, target, reduction, delta)
}

// SmoothL1 is [Huber] divided by its threshold, and takes the same options.
func SmoothL1(input, target *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "SmoothL1", options: options}
	reduction, beta := s.reduction(), s.between(0, math.Inf(1), "WithThreshold", setting(&s, "WithThreshold", 1.0))
	s.finishPair(input, target)
	if beta == 0 {
		return call(opL1, input, target, reduction)
	}
	return call(opSmoothL1, input, target, reduction, beta)
}

// BCE is the binary cross-entropy of probabilities. It takes [WithReduction] and [WithWeight].
// Prefer [BCEWithLogits], which is stabler and safe under autocast.
func BCE(probs, target *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "BCE", options: options}
	reduction, weight := s.reduction(), s.tensor("WithWeight")
	s.finishPair(probs, target)
	if weight != nil {
		weight = weight.ExpandAs(target)
		defer weight.Free()
	}
	return call(opBCE, probs, target, weight, reduction)
}

// BCEWithLogits is [BCE] of a sigmoid. It takes [WithReduction], [WithWeight] and [WithPositiveWeight].
func BCEWithLogits(logits, target *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "BCEWithLogits", options: options}
	reduction, weight, positive := s.reduction(), s.tensor("WithWeight"), s.tensor("WithPositiveWeight")
	s.finishPair(logits, target)
	return call(opBCEWithLogits, logits, target, weight, positive, reduction)
}

// KLDiv is the divergence of log-probabilities from target probabilities. It takes [WithLogTarget]
// and [WithReduction], where "batchmean" gives the divergence of a sample, and the default, as in
// PyTorch, divides that by the number of classes.
func KLDiv(logProbs, target *torch.Tensor, options ...Option) *torch.Tensor {
	const sum, batchMean = 2, 3
	s := settings{of: "KLDiv", options: options}
	reduction := s.oneOf("WithReduction", setting(&s, "WithReduction", "mean"), "none", "mean", "sum", "batchmean")
	logTarget := setting(&s, "WithLogTarget", false)
	s.finishPair(logProbs, target)
	loss := call(opKLDiv, logProbs, target, min(reduction, sum), logTarget)
	if reduction != batchMean || logProbs.Dim() == 0 {
		return loss
	}
	defer loss.Free()
	return loss.DivScalar(logProbs.Size(0))
}

// CosineEmbedding draws rows of a and b together where the target is 1, and apart where it is -1.
// It takes [WithReduction] and [WithMargin] (0).
func CosineEmbedding(a, b, target *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "CosineEmbedding", options: options}
	reduction, margin := s.reduction(), setting(&s, "WithMargin", 0.0)
	s.finish()
	return call(opCosineEmbedding, a, b, target, margin, reduction)
}

// MarginRanking ranks a above b where the target is 1, and below where it is -1. It takes
// [WithReduction] and [WithMargin] (0).
func MarginRanking(a, b, target *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "MarginRanking", options: options}
	reduction, margin := s.reduction(), setting(&s, "WithMargin", 0.0)
	s.finish()
	return call(opMarginRanking, a, b, target, margin, reduction)
}

// TripletMargin draws an anchor nearer to its positive than to its negative, by Euclidean distance.
// It takes [WithReduction], [WithMargin] (1) and [WithEps] (1e-6).
func TripletMargin(anchor, positive, negative *torch.Tensor, options ...Option) *torch.Tensor {
	s := settings{of: "TripletMargin", options: options}
	reduction, margin, eps := s.reduction(), s.positive("WithMargin", setting(&s, "WithMargin", 1.0)), s.eps(1e-6)
	s.finish()
	return call(opTripletMargin, anchor, positive, negative, margin, 2.0, eps, false, reduction)
}

// CTC is the connectionist temporal classification loss of [length, batch, classes]
// log-probabilities. The targets are padded to [batch, longest], or joined end to end. It takes
// [WithReduction], [WithBlank] and [WithZeroInfinity].
func CTC(logProbs, targets *torch.Tensor, inputLengths, targetLengths []int, options ...Option) *torch.Tensor {
	s := settings{of: "CTC", options: options}
	reduction, blank, zeroInfinity := s.reduction(), setting(&s, "WithBlank", 0), setting(&s, "WithZeroInfinity", false)
	s.finish()
	s.atLeast(0, "an input's length", inputLengths...)
	s.atLeast(0, "a target's length", targetLengths...)
	if targets.Device() == torch.CPU {
		checkLabels(&s, targets, targetLengths, logProbs.Size(-1))
	}
	return call(opCTC, logProbs, targets, inputLengths, targetLengths, blank, reduction, zeroInfinity)
}

// checkLabels guards libtorch's CPU kernel, which uses them as addresses. Padding may be anything.
func checkLabels(s *settings, targets *torch.Tensor, lengths []int, classes int) {
	shape := targets.Shape()
	for i, label := range torch.ToSlice[int](targets) {
		if len(shape) == 2 && len(lengths) == shape[0] && i%shape[1] >= lengths[i/shape[1]] {
			continue
		}
		if label < 0 || label >= classes {
			s.fail("target %d is not one of %d classes", label, classes)
		}
	}
}
