package llama

import (
	"errors"
	"math"

	"github.com/gallop-ml/gallop/torch"
)

// choose returns each row's next token. It applies the settings in transformers' order, so a seed gives its draws.
func (g *generation) choose(logits *torch.Tensor) ([]int, error) {
	// Without this, NaN would pass for the likeliest token, or end the process on a GPU.
	if logits.Amax(torch.Dim(1)).IsFinite().All().Item() == 0 {
		return nil, errors.New("the model's logits are not finite: its weights are ruined, or it overflows in this precision")
	}
	if penalty := g.RepetitionPenalty; penalty != 0 && penalty != 1 {
		seen := g.tokens(0, len(g.rows[0].tokens))
		scores := logits.Gather(1, seen)
		logits = logits.Scatter(1, seen, torch.Where(scores.LtScalar(0), scores.MulScalar(penalty), scores.DivScalar(penalty)))
	}
	if g.Temperature == 0 {
		return torch.ToSlice[int](logits.ArgMax(torch.Dim(1))), nil
	}
	// With the largest at 0, no temperature overflows.
	logits = logits.Sub(logits.Amax(torch.Dim(1), torch.KeepDim())).DivScalar(max(g.Temperature, 1e-30))
	if g.TopK > 0 && g.TopK < logits.Size(1) {
		best, _ := logits.TopK(g.TopK)
		logits = logits.MaskedFillScalar(logits.Lt(best.Narrow(1, -1, 1)), math.Inf(-1))
	}
	if g.TopP > 0 && g.TopP < 1 {
		rising, order := logits.Sort()
		tail := rising.Softmax(1).CumSum(1).LeScalar(1 - g.TopP)
		tail.Select(1, -1).ZeroInPlace() // the likeliest always stays
		logits = logits.MaskedFillScalar(tail.Scatter(1, order, tail), math.Inf(-1))
	}
	var options []torch.Option
	if g.Generator != nil {
		options = append(options, torch.Arg("generator", g.Generator))
	}
	return torch.ToSlice[int](logits.Softmax(1).Multinomial(1, options...)), nil
}
