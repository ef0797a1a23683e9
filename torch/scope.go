package torch

import "github.com/gallop-ml/gallop/internal/native"

// Scope runs f, and then frees every tensor that this goroutine made in it, except those that were
// kept with [Tensor.Keep]. It does so also if f panics. Scopes nest.
func Scope(f func()) { native.Scope(func(native.Spare) { f() }) }

// Tidy is [Scope] for a function with a result. The tensors in the result, which may be a tensor or
// any struct, slice or map that holds some, move to the enclosing scope if there is one, and to the
// garbage collector if not.
func Tidy[T any](f func() T) (result T) {
	native.Scope(func(spare native.Spare) {
		result = f()
		if t, ok := any(result).(*Tensor); ok {
			spare.Tensor(t.native())
		} else {
			native.Walk(result, spare.Tensor)
		}
	})
	return result
}

// Keep takes t out of its scope, so that it lives until it is unreachable or freed. It returns t.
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
