// Package deferred works on tensors that nn.Defer has left without memory. Each function treats an
// ordinary tensor as one whose work has been done. csrc/src/lazy/deferred.cpp has the mechanism.
package deferred

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	is              = native.NewFunc("deferred.is")
	assign          = native.NewFunc("deferred.assign")
	emptyLike       = native.NewFunc("deferred.empty_like")
	from            = native.NewFunc("deferred.from")
	materialize     = native.NewFunc("deferred.materialize")
	forget          = native.NewFunc("deferred.forget")
	generatorStates = native.NewFunc("deferred.generator_states")
)

// Is reports whether a tensor has yet to get its elements.
func Is(t *torch.Tensor) bool { return is.Call(t).Bool(0) }

// EmptyLike returns a tensor of another shape, which is deferred if t is.
func EmptyLike(t *torch.Tensor, shape []int) *torch.Tensor {
	if !Is(t) {
		return torch.Empty(shape, t.DType(), t.Device())
	}
	return (*torch.Tensor)(emptyLike.Call(t, shape).Tensor(0))
}

// From returns a CPU tensor whose elements read will supply, as a new contiguous tensor, if they are needed.
func From(shape []int, dtype torch.DType, read func() *torch.Tensor) *torch.Tensor {
	origin := native.Callback(func(native.Values) []any { return []any{read()} })
	return (*torch.Tensor)(from.Call(shape, dtype, origin).Tensor(0))
}

// Assign copies source into to. If to is deferred, that waits until it is read.
func Assign(to, source *torch.Tensor) { assign.Call(to, source) }

// Materialize gives the tensors their elements.
func Materialize(tensors []*torch.Tensor) { materialize.Call(tensors) }

// Forget says that the tensors are about to be overwritten, so that their first values are never made.
// Tensors that share a storage must all be forgotten before any is written.
func Forget(tensors []*torch.Tensor) { forget.Call(tensors) }

// GeneratorStates returns the live states from which a tensor's random values will be drawn.
func GeneratorStates(t *torch.Tensor) []*torch.Tensor {
	return native.As[torch.Tensor](generatorStates.Call(t).Tensors(0))
}
