package torch

import "github.com/gallop-ml/gallop/internal/native"

// Why there are scopes: Python frees a tensor the moment that its last reference goes, but Go's
// collector runs later, and sees only a small handle where libtorch holds megabytes. Gallop starts
// collections as native memory grows, which bounds the waste. A scope avoids it: a step's temporaries
// go when the step ends, and the next step reuses their memory.
//
// A scope owns handles, not elements. libtorch counts the references to the elements, so a view, a
// parameter's gradient or a tensor that autograd saved outlives the handle that it came from. That is
// why a forward pass may run in a scope that ends before the backward pass begins.
//
// Each live handle has one owner: the innermost scope that was open on the goroutine that made it, or
// else the collector. Ownership only moves outward, by Tidy to the next scope and by Keep to the
// collector. So a function can open a scope without knowing who owns its arguments: it cannot free
// them. Storing a handle in a struct or sending it to another goroutine does not change its owner.
//
// Owning a handle does not keep it alive. If memory grows far enough inside a scope to start a collection,
// the collector takes the scope's unreachable tensors too. So a scope is never needed for correctness,
// and one that is too wide costs only speed: its end is the latest that its tensors go.
//
// An operator takes no scope as an argument. It finds the scope through its goroutine, as it does the
// modes, and a scope takes a function so that it is sure to be closed on that goroutine. Package native
// does this bookkeeping.

// Scope runs f, and then frees every tensor that this goroutine made in it, except those that were
// kept with [Tensor.Keep]. It does so also if f panics. Scopes nest.
//
// It never frees a tensor that was made before it began, or by another goroutine. Assigning a tensor
// to an outer variable does not keep it: a later use is an [*Error]. To get one out, use [Tidy].
//
// Tensors that f has dropped may go sooner, by the garbage collector, so a long f is bounded too.
func Scope(f func()) { native.Scope(func(native.Spare) { f() }) }

// Tidy is [Scope] for a function with a result. The tensors in the result, which may be a tensor or
// any struct, slice or map that holds some, move to the enclosing scope if there is one, and to the
// garbage collector if not. Those that f did not make stay with their owners.
func Tidy[T any](f func() T) (result T) {
	native.Scope(func(spare native.Spare) {
		result = f()
		if t, ok := any(result).(*Tensor); ok { // the usual result needs no reflection
			spare.Tensor(t.native())
		} else {
			native.Walk(result, spare.Tensor)
		}
	})
	return result
}

// Keep takes t out of its scope and all enclosing ones, so that it lives until it is unreachable or
// freed. It is for what must outlast a scope that your caller may have opened, such as a cache that
// a model fills in its first step. It returns t.
func (t *Tensor) Keep() *Tensor {
	if t != nil {
		t.native().Keep()
	}
	return t
}

// Free releases this handle now. The elements go when no other handle, view or autograd graph needs
// them. Freeing a tensor twice, or a nil one, does nothing.
func (t *Tensor) Free() { t.native().Free() }

// LiveTensors returns the number of handles that have not been released.
func LiveTensors() int { return native.LiveTensors() }

// LiveBytes returns the bytes that CPU tensors hold, those of autograd graphs included.
func LiveBytes() int64 { return native.CPUBytes() }
