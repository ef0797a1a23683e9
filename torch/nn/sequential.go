package nn

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Layer is a module from one tensor to another, which a [Sequential] can hold.
type Layer interface {
	Forward(x *torch.Tensor) *torch.Tensor
}

// Func makes a [Layer] of a function. It must hold no parameters, since none would be found.
type Func func(x *torch.Tensor) *torch.Tensor

// Forward calls f, and frees the tensors that it made on the way to its result.
func (f Func) Forward(x *torch.Tensor) *torch.Tensor {
	if f == nil {
		native.Fail("Func: the function is nil")
	}
	return torch.Tidy(func() *torch.Tensor { return distinctFrom(x, f(x)) })
}

var sameTensor = native.NewFunc("tensor.handle")

// distinctFrom makes it safe for a caller to free an output and keep the input.
func distinctFrom(input, output *torch.Tensor) *torch.Tensor {
	if output == input {
		return call(sameTensor, input)
	}
	return output
}

// Sequential runs layers one after another. Their keys are 0, 1 and so on.
type Sequential struct {
	Layers []Layer `nn:",inline"`
}

// NewSequential returns a chain of layers.
func NewSequential(layers ...Layer) *Sequential { return &Sequential{slices.Clone(layers)} }

// Forward runs each layer in a scope, and frees its output as soon as the next has used it. A layer
// that stores a tensor for later must Keep it.
func (s *Sequential) Forward(x *torch.Tensor) *torch.Tensor {
	return runLayer(s, (*Sequential).forward, x)
}

func (s *Sequential) forward(x *torch.Tensor) *torch.Tensor {
	return distinctFrom(x, inSequence(s.Layers, x))
}

// inSequence nests scopes, and does not call Free, because a layer may return a tensor that it still owns.
func inSequence(layers []Layer, x *torch.Tensor) *torch.Tensor {
	last := len(layers) - 1
	if last < 0 {
		return x
	}
	if layers[last] == nil {
		native.Fail("Sequential: layer %d is nil", last)
	}
	return torch.Tidy(func() *torch.Tensor { return layers[last].Forward(inSequence(layers[:last], x)) })
}
