package native

import (
	"errors"
	"runtime"
	"sync/atomic"
)

// Tensor is one reference to a libtorch tensor. Package torch defines its own type from it.
type Tensor struct{ handle handle }

// Object is one reference to any other native value.
type Object struct{ handle handle }

// Free gives up the reference. Doing so again, or to nil, does nothing.
func (t *Tensor) Free() {
	if t != nil {
		t.handle.free()
	}
}

// Free gives up the reference. Doing so again, or to nil, does nothing.
func (o *Object) Free() {
	if o != nil {
		o.handle.free()
	}
}

// Alive reports whether t may still be used.
func (t *Tensor) Alive() bool { return t.handle.state.Load()&alive != 0 }

// Keep takes t from its scope, if it has one, and gives it to the garbage collector.
func (t *Tensor) Keep() {
	if err := t.handle.keep(); err != nil {
		Fail("Keep: %w", err)
	}
}

// The low bits of a handle's state count the calls that are using it. Whoever brings the state to
// zero releases the native reference, so a Free never pulls it from under a running call.
const (
	alive  = 1 << 31
	scoped = 1 << 30
)

type handle struct {
	self  *handle // tells a copy of the struct, which owns nothing, from the original
	state atomic.Uint32
	reference
	cleanup runtime.Cleanup
}

// reference is the part of a handle that its cleanup needs.
type reference struct {
	address uintptr
	gpu     gpuCharge
}

// charge counts the memory that the CPU allocator does not, while the garbage collector owns it.
func (r reference) charge() {
	charged.Add(tensorOverhead)
	r.gpu.add()
}

func (r reference) discharge() {
	charged.Add(-tensorOverhead)
	r.gpu.remove()
}

func (r reference) isTensor() bool { return r.address&1 == 0 }

// tensorOverhead is about what a tensor costs in native memory besides its elements.
const tensorOverhead = 512

func (h *handle) init(address uintptr, gpu gpuCharge) {
	h.self, h.reference = h, reference{address, gpu}
	h.state.Store(alive)
	if h.isTensor() {
		liveTensors.Add(1)
	}
}

func (h *handle) collectLater() {
	h.charge()
	h.cleanup = runtime.AddCleanup(h, func(r reference) {
		r.discharge()
		r.release()
	}, h.reference)
}

func (h *handle) keep() error {
	if err := h.hold("tensor"); err != nil {
		return err
	}
	defer h.letGo()
	if h.state.And(^uint32(scoped))&scoped != 0 {
		h.collectLater()
		relieve(CPUBytes())
	}
	return nil
}

func (h *handle) hold(kind string) error {
	if h.self != h {
		return errors.New("this " + kind + " is a zero value or a copied struct: pass on the pointer that Gallop returned")
	}
	for {
		state := h.state.Load()
		if state&alive == 0 {
			return errors.New("use of a freed " + kind + ": Free was called on it, or its scope has ended (Keep takes a tensor out of its scope)")
		}
		if h.state.CompareAndSwap(state, state+1) {
			return nil
		}
	}
}

func (h *handle) letGo() {
	if h.state.Add(^uint32(0)) == 0 {
		h.destroy()
	}
}

func (h *handle) free() {
	if h.self == h && h.disown(alive) {
		h.destroy()
	}
}

// disown ends the handle's life if its state has all the given bits. It reports whether the caller
// must release the reference, which is so unless a call is still using it.
func (h *handle) disown(required uint32) bool {
	for {
		state := h.state.Load()
		if state&required != required {
			return false
		}
		if users := state &^ (alive | scoped); h.state.CompareAndSwap(state, users) {
			return users == 0
		}
	}
}

func (h *handle) destroy() {
	if h.cleanup != (runtime.Cleanup{}) {
		h.cleanup.Stop()
		h.discharge()
	}
	h.release()
	runtime.KeepAlive(h) // or the cleanup could be queued before it is stopped
}

func (r reference) release() {
	releaseOne(r.address)
	if r.isTensor() {
		liveTensors.Add(-1)
	}
}
