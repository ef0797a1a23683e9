// Package clipguard lets whoever manages a parameter's gradient see it being clipped.
//
// Under sharding or float16 the gradient on a parameter is not the true one, so clipping it is wrong.
// Package optim's clipping functions get nothing but tensors, with no way back to a strategy or a
// scaler. That is why the guards are in a table that belongs to the process.
package clipguard

import (
	"slices"
	"sync"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Guard sees a parameter that the named function of package optim was given. It may refuse it with a
// panic, and must not call this package.
type Guard func(call string, param torch.NamedTensor)

var (
	mu     sync.Mutex
	guards = map[uintptr][]*Guard{} // by the parameter's identity
)

// Add puts a guard on some parameters.
func Add(params []torch.NamedTensor, guard Guard) (remove func()) {
	mu.Lock()
	defer mu.Unlock()
	ids := make([]uintptr, len(params))
	for i, p := range params {
		ids[i] = (*native.Tensor)(p.Tensor).Identity()
		guards[ids[i]] = append(guards[ids[i]], &guard)
	}
	return func() {
		mu.Lock()
		defer mu.Unlock()
		for _, id := range ids {
			guards[id] = slices.DeleteFunc(guards[id], func(g *Guard) bool { return g == &guard })
			if len(guards[id]) == 0 {
				delete(guards, id)
			}
		}
	}
}

// Check shows each parameter to its guards.
func Check(call string, params []torch.NamedTensor) {
	mu.Lock()
	defer mu.Unlock()
	if len(guards) == 0 {
		return
	}
	for _, p := range params {
		for _, guard := range guards[(*native.Tensor)(p.Tensor).Identity()] {
			(*guard)(call, p)
		}
	}
}
