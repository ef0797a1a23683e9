// Package native loads the shim and calls it. It is the only package with cgo.
//
// A [Func] names either a function that a file in csrc/src defines, or a libtorch operator:
//
//	var (
//		shape = native.NewFunc("tensor.shape")
//		fused = native.NewOp("aten::_fused_sgd_")
//	)
//
//	sizes := shape.Call(t).Ints(0)     // panics with a *torch.Error
//	_, err := fused.Try(params, grads) // returns it instead
//
// Arguments may be nil, bools, numbers, strings, slices, pointers to these (nil for none), package
// torch's tensors, dtypes, devices, generators and options, an [*Object] or a [Callback]. One
// []byte may be passed, which the shim reads or fills in place. Results come back as [Values].
// A *native.Tensor converts to and from *torch.Tensor; [As] converts slices of them.
//
// Generated operators use [Func.Begin], which builds the same call without allocating.
//
// # Ownership
//
// A tensor that a call returns belongs to the innermost [Scope] of the calling goroutine, or to the
// garbage collector if there is none. An object always belongs to the collector. A call holds its
// arguments, so that a Free on another goroutine takes effect only when the call has returned.
// scope.go explains how a scope stays bounded, and collect.go when the collector runs.
//
// # Threads
//
// libtorch keeps modes in thread-local storage, while goroutines move between threads. goroutine.go
// explains how a call finds the scope and the modes of its goroutine.
package native
