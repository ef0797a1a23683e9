// Package swapped knows which weights hold other values than their own for a while, as inside nn.MovingAverage.Use. A
// checkpoint would then save the wrong ones, and a step would be undone.
package swapped

import (
	"sync"
	"sync/atomic"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	marked sync.Map     // by the tensor's identity
	count  atomic.Int64 // so that a step pays nothing while none is marked
)

// Set marks a tensor, or ends that. The tensor must live until then.
func Set(t *torch.Tensor, on bool) {
	id := (*native.Tensor)(t).Identity()
	if on {
		if _, was := marked.Swap(id, nil); !was {
			count.Add(1)
		}
	} else if _, was := marked.LoadAndDelete(id); was {
		count.Add(-1)
	}
}

// Any reports whether one of the tensors is marked.
func Any(tensors []torch.NamedTensor) bool {
	if count.Load() == 0 {
		return false
	}
	for _, t := range tensors {
		if _, is := marked.Load((*native.Tensor)(t.Tensor).Identity()); is {
			return true
		}
	}
	return false
}
