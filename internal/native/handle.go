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

// A handle's state is one word, so that Free, Keep and the end of a scope can race with calls and with
// each other. Its low bits count the calls that are using it. The native reference is released when it
// is neither alive nor in use, so a Free never pulls that from under a running call.
const (
	users       = 1<<30 - 1
	collectable = 1 << 30 // the garbage collector releases it, unless somebody does so first
	alive       = 1 << 31
	owners      = ^uint64(1<<32 - 1) // the number of the scope that owns it, or 0
)

type handle struct {
	self  *handle // tells a copy of the struct, which owns nothing, from the original
	state atomic.Uint64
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

func (h *handle) init(r reference, owner uint64) {
	h.self, h.reference = h, r
	h.state.Store(alive | owner)
	if h.isTensor() {
		liveTensors.Add(1)
	}
}

// collectLater has the garbage collector release the reference once the handle is unreachable. The
// caller must hold the handle, or be the only one to know it.
func (h *handle) collectLater() {
	if h.state.Or(collectable)&collectable != 0 {
		return
	}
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
	if h.state.And(^owners)&owners != 0 {
		h.collectLater()
		collectIfDue(CPUBytes())
	}
	return nil
}

func (h *handle) ownedBy(owner uint64) bool { return h.state.Load()&owners == owner }

// move changes the handle's owner, and reports whether it had the first one.
func (h *handle) move(from, to uint64) bool {
	for {
		state := h.state.Load()
		if state&owners != from || h.self != h {
			return false
		}
		if h.state.CompareAndSwap(state, state&^owners|to) {
			return true
		}
	}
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
	if h.state.Add(^uint64(0))&^collectable == 0 {
		h.destroy()
	}
}

func (h *handle) free() {
	if h.self == h && h.disown(alive, alive) {
		h.destroy()
	}
}

// disown ends the handle's life if those bits of its state are as wanted. It reports whether the caller
// must release the reference, which is so unless a call is still using it.
func (h *handle) disown(bits, wanted uint64) bool {
	for {
		state := h.state.Load()
		if state&bits != wanted {
			return false
		}
		if h.state.CompareAndSwap(state, state&^(alive|owners)) {
			return state&users == 0
		}
	}
}

func (h *handle) destroy() {
	h.stopCleanup()
	h.release()
}

func (h *handle) stopCleanup() {
	if h.state.Load()&collectable != 0 {
		h.cleanup.Stop()
		h.discharge()
		runtime.KeepAlive(h) // or the cleanup could be queued before it is stopped
	}
}

func (r reference) release() {
	releaseOne(r.address)
	if r.isTensor() {
		liveTensors.Add(-1)
	}
}
