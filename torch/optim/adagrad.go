package optim

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

const sumSlot = "sum"

var (
	fusedAdagrad = native.NewFunc("optim.adagrad")
	coalesce     = native.NewOp("aten::coalesce")
	sparseMask   = native.NewOp("aten::sparse_mask")
	sparseValues = native.NewOp("aten::_values")
)

// NewAdagrad returns Adagrad. It takes [LRDecay], [InitialAccumulator], [Eps], [WeightDecay] and
// [Maximize], and sparse gradients unless there is weight decay.
func NewAdagrad(params []torch.NamedTensor, lr float64, options ...Option) *Standard {
	return newStandard(algorithm{
		name:     "Adagrad",
		defaults: Group{Eps: 1e-10},
		options:  []string{"LRDecay", "InitialAccumulator", "Eps", "WeightDecay", "Maximize"},
		required: []string{stepSlot, sumSlot},
		prepare: func(g *Group, param *torch.Tensor, s slots) {
			if s[sumSlot] == nil {
				ensure(s, param, stepSlot, sumSlot)
				torch.Scope(func() { asReal(s[sumSlot]).FillScalarInPlace(g.InitialAccumulator) })
			}
		},
		update: updateAdagrad,
		fused: func(g *Group, b *batch, skip *torch.Tensor) {
			fusedAdagrad.Call(b.params, b.column(sumSlot, true), b.column(stepSlot, true), skip,
				g.LR, g.LRDecay, g.WeightDecay, g.Eps, g.Maximize)
		},
		takesSparse: func(g *Group) bool { return g.WeightDecay == 0 },
	}, params, lr, options)
}

func updateAdagrad(g *Group, param, grad *torch.Tensor, s slots, step float64) {
	rate := g.LR / (1 + float64((step-1)*g.LRDecay))
	if grad.Layout() != torch.Strided {
		updateAdagradRows(param, grad, s[sumSlot], rate, g.Eps)
		return
	}
	grad = asReal(decayed(g, param, grad))
	sum := asReal(s[sumSlot]).AddcmulInPlace(grad, grad)
	asReal(param).AddcdivInPlace(grad, sum.Sqrt().AddScalarInPlace(g.Eps), value(-rate))
}

// updateAdagradRows touches only the elements that a sparse gradient lists.
func updateAdagradRows(param, grad, sum *torch.Tensor, rate, eps float64) {
	run := func(op *native.Func, args ...any) *torch.Tensor { return (*torch.Tensor)(op.Call(args...).Tensor(0)) }
	grad = run(coalesce, grad)
	values, scratch := run(sparseValues, grad), grad.Clone()
	scratchValues := run(sparseValues, scratch).CopyInPlace(values.PowScalar(2))
	sum.AddInPlace(scratch)
	divisor := run(sparseValues, run(sparseMask, sum, grad)).SqrtInPlace().AddScalarInPlace(eps)
	scratchValues.CopyInPlace(values.Div(divisor))
	param.AddInPlace(scratch, alpha(-rate))
}
