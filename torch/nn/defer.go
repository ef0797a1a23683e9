package nn

import (
	"github.com/gallop-ml/gallop/internal/deferred"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var deferring = native.NewFunc("deferred.enter")

// Defer calls a model's constructor, and returns the model without the memory of its tensors:
//
//	model := nn.Defer(NewGPT)
//
// A tensor remembers how it was to be filled, and gets its elements when they are first needed. They
// are those of an ordinary build, and the generators end where that would leave them. So a fully
// sharded model never exists whole, and weights that are loaded are never drawn.
//
// What is put off is making a tensor with Empty, Zeros, Ones, Full, Rand or Randn, and then filling or
// changing it in place, as the layers and most initialisers do. Any other operator, such as Randn's result
// times a number, works as usual and takes the memory.
func Defer[Model any](build func() Model) (model Model) {
	native.Guarded(deferring, func() { model = build() })
	return model
}

// Materialize gives a model from [Defer] the elements that it lacks. Preparing it does so too. A model
// works without this call, but its operators are a little slower.
func Materialize(model any) {
	var tensors []*torch.Tensor
	for _, e := range survey(model).tensors {
		tensors = append(tensors, e.Tensor)
	}
	deferred.Materialize(tensors)
}
