package native

// #include <stddef.h>
// #include <stdint.h>
import "C"

import (
	"runtime"
	"runtime/cgo"
	"unsafe"
)

// Callback is a Go function that the shim may keep and call later, from any thread. It runs in a
// scope of its own, which owns its tensor arguments. A panic in it becomes a C++ exception, and so
// the error of the call that led to it, which wraps the panic's value if that is an error.
type Callback func(args Values) (results []any)

var finishCallback = NewFunc("callback.finish")

func (c *Call) callback(f Callback) {
	if f == nil {
		c.none()
		return
	}
	id := uintptr(cgo.NewHandle(f))
	c.callbacks = append(c.callbacks, id)
	c.args = append(c.args, tagCallback, uint64(id))
}

func forget(id uintptr) { cgo.Handle(id).Delete() }

//export gallopForget
func gallopForget(id C.uintptr_t) { forget(uintptr(id)) }

//export gallopInvoke
func gallopInvoke(id, pending C.uintptr_t, args *C.uint64_t, length C.size_t) {
	// The callback may wait for other goroutines' operators, so it lends them its caller's place.
	// It must not wait to get that back: see enterKernels.
	kernels.leave()
	defer kernels.barge()
	// Pinned, since a roaming goroutine would set its own modes over those that libtorch has set.
	Pinned(func() {
		Scope(func(s Spare) {
			s.local.callbacks++
			defer func() { s.local.callbacks-- }()
			in := Call{results: unsafe.Slice((*uint64)(args), length), local: s.local}
			answer(int(pending), cgo.Handle(id), &in)
		})
	})
}

// answer runs a callback, and gives the shim its results or its panic.
func answer(pending int, callback cgo.Handle, in *Call) {
	returned := false
	// Nothing may unwind through the C++ frames below.
	defer func() {
		if p := recover(); p != nil {
			_, _ = finishCallback.Try(pending, panics.describe(p))
		} else if !returned {
			// runtime.Goexit skips the destructors that would restore this thread's modes. A thread
			// that is still locked ends with its goroutine, so no other can inherit them.
			runtime.LockOSThread()
		}
	}()
	results := callback.Value().(Callback)(in.Rest())
	finishCallback.Call(append([]any{pending, nil}, results...)...)
	returned = true
}
