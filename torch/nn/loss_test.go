package nn_test

import (
	"testing"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

func TestLossesMatchPyTorch(t *testing.T) {
	type T = *torch.Tensor
	const classes, pair = "r(6, 4), ints(4, 6), torch.rand(4)", "r(6, 4), r(6, 4)"
	const binary, signs = "p(6, 4), torch.rand(6, 4), torch.rand(4), torch.rand(4)", "T([1., -1, -1, 1, -1, 1])"
	const logProbs = "r(7, 3, 5).log_softmax(2).detach().requires_grad_()"
	var comparisons []comparison
	for _, reduction := range []string{"mean", "sum", "none"} {
		how := nn.WithReduction(reduction)
		if reduction == "mean" {
			how = nn.Option{}
		}
		add := func(call, inputs string, f func(x tensors) T) {
			comparisons = append(comparisons, function("F."+call+", reduction='"+reduction+"')", inputs, f))
		}
		add("cross_entropy(*x[:2]", classes, func(x tensors) T { return nn.CrossEntropy(x[0], x[1], how) })
		add("cross_entropy(*x, ignore_index=1, label_smoothing=0.1", classes, func(x tensors) T {
			return nn.CrossEntropy(x[0], x[1], how, nn.WithWeight(x[2]), nn.WithIgnoreIndex(1), nn.WithLabelSmoothing(0.1))
		})
		add("cross_entropy(*x", "r(2, 4, 3), T([[0, -100, 3], [1, 1, 2]])", func(x tensors) T { return nn.CrossEntropy(x[0], x[1], how) })
		add("cross_entropy(x[0], x[1]", "r(6, 4), p(6, 4)", func(x tensors) T { return nn.CrossEntropy(x[0], x[1], how) })
		add("nll_loss(*x, ignore_index=1", classes, func(x tensors) T { return nn.NLL(x[0], x[1], how, nn.WithWeight(x[2]), nn.WithIgnoreIndex(1)) })
		add("mse_loss(*x", pair, func(x tensors) T { return nn.MSE(x[0], x[1], how) })
		add("l1_loss(*x", pair, func(x tensors) T { return nn.L1(x[0], x[1], how) })
		add("huber_loss(*x", pair, func(x tensors) T { return nn.Huber(x[0], x[1], how) })
		add("huber_loss(*x, delta=0.4", pair, func(x tensors) T { return nn.Huber(x[0], x[1], how, nn.WithThreshold(0.4)) })
		add("smooth_l1_loss(*x", pair, func(x tensors) T { return nn.SmoothL1(x[0], x[1], how) })
		add("smooth_l1_loss(*x, beta=0", pair, func(x tensors) T { return nn.SmoothL1(x[0], x[1], how, nn.WithThreshold(0)) })
		add("binary_cross_entropy(*x[:3]", binary, func(x tensors) T { return nn.BCE(x[0], x[1], how, nn.WithWeight(x[2])) })
		add("binary_cross_entropy_with_logits(*x[:3], pos_weight=x[3]", binary, func(x tensors) T {
			return nn.BCEWithLogits(x[0], x[1], how, nn.WithWeight(x[2]), nn.WithPositiveWeight(x[3]))
		})
		add("kl_div(*x, log_target=True", pair, func(x tensors) T { return nn.KLDiv(x[0], x[1], how, nn.WithLogTarget(true)) })
		add("cosine_embedding_loss(*x, margin=0.1", pair+", "+signs, func(x tensors) T { return nn.CosineEmbedding(x[0], x[1], x[2], how, nn.WithMargin(0.1)) })
		add("margin_ranking_loss(*x", "r(6), r(6), "+signs, func(x tensors) T { return nn.MarginRanking(x[0], x[1], x[2], how) })
		add("triplet_margin_loss(*x", pair+", r(6, 4)", func(x tensors) T { return nn.TripletMargin(x[0], x[1], x[2], how) })
		add("ctc_loss(*x, [7, 5, 6], [3, 1, 2]", logProbs+", T([[1, 2, 2], [4, -1, -1], [3, 1, 99]])", func(x tensors) T {
			return nn.CTC(x[0], x[1], []int{7, 5, 6}, []int{3, 1, 2}, how)
		})
		add("ctc_loss(*x, [2, 5, 6], [3, 1, 2], 4, zero_infinity=True", logProbs+", ints(4, 6)", func(x tensors) T {
			return nn.CTC(x[0], x[1], []int{2, 5, 6}, []int{3, 1, 2}, how, nn.WithBlank(4), nn.WithZeroInfinity(true))
		})
	}
	compareAll(t, append(comparisons, function("F.kl_div(*x, reduction='batchmean')", "r(6, 4), p(6, 4)", func(x tensors) T {
		return nn.KLDiv(x[0], x[1], nn.WithReduction("batchmean"))
	})))
}
