package nn

import (
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"weak"

	"github.com/gallop-ml/gallop/torch"
)

// Freeze stops the parameters of a model, or of any part of one, from training. It drops their
// gradients, which an optimizer would go on applying. Batch norm's statistics follow [Eval] instead.
func Freeze(model any) {
	for _, p := range Parameters(model) {
		if p.Tensor.RequiresGrad() {
			markLearnable(p.Tensor)
		}
		p.Tensor.SetRequiresGrad(false).SetGrad(nil)
	}
}

// Unfreeze lets every parameter train that can, which integer and bool ones cannot.
//
// A tensor in an untagged field is a parameter, even a constant such as a window. So Unfreeze warns,
// through [slog.Default], of those that come from neither a layer nor [NewParameter] and that [Freeze]
// did not find training.
func Unfreeze(model any) {
	var doubtful []string
	for _, p := range Parameters(model) {
		differentiable := isDifferentiable(p.Tensor.DType())
		if differentiable && !p.Tensor.RequiresGrad() && !isLearnable(p.Tensor) {
			doubtful = append(doubtful, p.Name)
		}
		p.Tensor.SetRequiresGrad(differentiable)
	}
	if len(doubtful) > 0 {
		slog.Warn("Unfreeze lets tensors train that were not made as parameters: tag a constant `nn:\",buffer\"`, "+
			"or make a parameter with nn.NewParameter", "tensors", abridge(doubtful))
	}
}

// learnable holds a weak pointer to each tensor that is known to be meant for training. libtorch has
// no such mark: to it, a frozen parameter and a constant are the same.
var learnable sync.Map

func markLearnable(t *torch.Tensor) *torch.Tensor {
	key := weak.Make(t)
	if _, marked := learnable.LoadOrStore(key, nil); !marked {
		runtime.AddCleanup(t, learnable.Delete, any(key))
	}
	return t
}

func isLearnable(t *torch.Tensor) bool {
	_, marked := learnable.Load(weak.Make(t))
	return marked
}

// ParameterCount is the number of elements in a model's parameters.
type ParameterCount struct{ Trainable, Total int }

// CountParameters counts tied weights once, and no buffers.
func CountParameters(model any) (count ParameterCount) {
	for _, p := range Parameters(model) {
		elements := p.Tensor.Numel()
		count.Total += elements
		if p.Tensor.RequiresGrad() {
			count.Trainable += elements
		}
	}
	return count
}

// Share returns the trainable fraction, from 0 to 1. It is 0 for a model with no parameters.
func (c ParameterCount) Share() float64 {
	if c.Total == 0 {
		return 0
	}
	return float64(c.Trainable) / float64(c.Total)
}

// String returns a report such as "10 of 40 parameters are trainable (25%)".
func (c ParameterCount) String() string {
	return fmt.Sprintf("%d of %d parameters are trainable (%.4g%%)", c.Trainable, c.Total, 100*c.Share())
}
