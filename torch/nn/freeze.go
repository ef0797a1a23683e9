package nn

import "fmt"

// Freeze stops the parameters of a model, or of any part of one, from training. It drops their
// gradients, which an optimizer would go on applying. Batch norm's statistics follow [Eval] instead.
func Freeze(model any) {
	for _, p := range Parameters(model) {
		p.Tensor.SetRequiresGrad(false).SetGrad(nil)
	}
}

// Unfreeze lets every parameter train that can, which integer and bool ones cannot.
func Unfreeze(model any) {
	for _, p := range Parameters(model) {
		p.Tensor.SetRequiresGrad(isDifferentiable(p.Tensor.DType()))
	}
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
