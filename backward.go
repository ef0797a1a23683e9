package gallop

import (
	"context"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Backward scales a loss, adds its gradients to those of the parameters, and outside
// [Accelerator.NoSync] averages them across ranks. A rank that has no data passes nil.
func (a *Accelerator) Backward(ctx context.Context, loss *torch.Tensor) error {
	u := &a.update
	u.begun = true
	u.earlier = len(u.unscaled)
	u.unsynced = u.unsynced[:0]
	if u.noSync {
		for _, o := range a.optimizers {
			u.unsynced = append(u.unsynced, o.opt)
		}
	}
	return attempt.Do(func() error {
		a.noteKeptGradients()
		scaled := a.scaler.Scale(loss)
		if scaled != loss {
			defer scaled.Free()
		}
		if u.noSync || !a.replicas.several {
			return a.strategy.Backward(ctx, scaled, !u.noSync)
		}
		if err := a.average(ctx, scaled); err != nil {
			return err
		}
		return a.endSplitPass(ctx)
	})
}

var retaining = native.NewFunc("autograd.retaining")

// BackwardConfig adjusts [Accelerator.BackwardWith].
type BackwardConfig struct {
	// OutputGrad is the gradient of the output, which may then have any shape. It is scaled as a loss
	// would be.
	OutputGrad *torch.Tensor
	// RetainGraph lets another pass go through the same graph.
	RetainGraph bool
}

// BackwardWith is [Accelerator.Backward] for an output that is not a loss, or whose graph is needed
// again. For higher-order gradients, put [torch.Grad] with [torch.CreateGraph] in the loss.
func (a *Accelerator) BackwardWith(ctx context.Context, output *torch.Tensor, config BackwardConfig) error {
	return attempt.Do(func() (err error) {
		loss := output
		if output != nil && config.OutputGrad != nil {
			loss = torch.Tidy(func() *torch.Tensor { return lossWithGradient(output, config.OutputGrad) })
			defer loss.Free()
		}
		if !config.RetainGraph {
			return a.Backward(ctx, loss)
		}
		native.Guarded(retaining, func() { err = a.Backward(ctx, loss) })
		return err
	})
}

// lossWithGradient returns a number whose gradient with respect to output is grad. So any strategy,
// which knows only losses, can take it.
func lossWithGradient(output, grad *torch.Tensor) (loss *torch.Tensor) {
	if !slices.Equal(output.Shape(), grad.Shape()) {
		native.Fail("BackwardWith: the output has shape %v, but its gradient has shape %v", output.Shape(), grad.Shape())
	}
	torch.EnableGrad(func() {
		loss = torch.Function{
			// In float32 at least, where the gradient scale fits.
			Forward: func(*torch.FunctionContext, []*torch.Tensor) []*torch.Tensor {
				return []*torch.Tensor{torch.Zeros(nil, widen(output.DType()), output.Device())}
			},
			Backward: func(_ *torch.FunctionContext, scale []*torch.Tensor) []*torch.Tensor {
				return []*torch.Tensor{grad.Detach().Mul(scale[0].Reshape(1)).Reshape(grad.Shape()...)}
			},
		}.Apply(output)[0]
	})
	return loss
}
