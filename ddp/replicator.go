package ddp

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var unaveraged = native.NewFunc("ddp.unaveraged")

// Reductions counts the calls of Backward with sync.
func (s *Strategy) Reductions() int { return s.engine.reductions }

// Reductions is [Strategy.Reductions].
func (s *ShardedStrategy) Reductions() int { return s.engine.reductions }

// HasLocalGradients reports whether a backward pass has added to the gradient of any of these
// parameters since that was last averaged. It involves no other rank.
func (s *Strategy) HasLocalGradients(params []torch.NamedTensor) bool {
	return s.engine.hasLocalGradients(params)
}

// HasLocalGradients is [Strategy.HasLocalGradients]. It takes the models' parameters, not shards.
func (s *ShardedStrategy) HasLocalGradients(params []torch.NamedTensor) bool {
	return s.engine.hasLocalGradients(params)
}

func (e *engine) hasLocalGradients(params []torch.NamedTensor) bool {
	addresses := unaveraged.Call(e.synchronizers).Ints(0)
	slices.Sort(addresses)
	return len(addresses) > 0 && slices.ContainsFunc(params, func(p torch.NamedTensor) bool {
		_, found := slices.BinarySearch(addresses, int(identity(p.Tensor)))
		return found
	})
}
