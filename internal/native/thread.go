package native

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

// thread is the state of one pinned goroutine, which alone touches it.
type thread struct {
	token   uintptr
	depth   int       // of open scopes
	start   int       // where the innermost scope's tensors begin in owned
	owned   []*Tensor // by all open scopes, outermost first
	garbage []uintptr // kept for its capacity
}

// threads maps tokens to threads. Token 0 stands for a goroutine that is not pinned.
var threads struct {
	byToken atomic.Pointer[[]*thread] // token - 1
	mu      sync.Mutex
	unused  []*thread
}

func threadFor(token uintptr) *thread {
	if token == 0 {
		return nil
	}
	return (*threads.byToken.Load())[token-1]
}

// pin returns the calling goroutine's thread, and whether this call pinned it. Only the outermost
// caller locks: iter.Pull aborts the process if the lock count changes under it.
func pin() (t *thread, first bool) {
	if err := Load(); err != nil {
		panic(binding.Error(err))
	}
	// No other goroutine can run on a thread that has a token.
	if t := threadFor(threadToken()); t != nil {
		return t, false
	}
	threads.mu.Lock()
	if last := len(threads.unused) - 1; last >= 0 {
		t, threads.unused = threads.unused[last], threads.unused[:last]
	} else {
		var all []*thread
		if known := threads.byToken.Load(); known != nil {
			all = *known
		}
		t = &thread{token: uintptr(len(all) + 1)}
		all = append(all, t)
		threads.byToken.Store(&all)
	}
	threads.mu.Unlock()
	runtime.LockOSThread()
	setThreadToken(t.token)
	return t, true
}

func (t *thread) unpin() {
	setThreadToken(0)
	runtime.UnlockOSThread()
	threads.mu.Lock()
	defer threads.mu.Unlock()
	threads.unused = append(threads.unused, t)
}

// Pinned runs f with the goroutine locked to its thread.
func Pinned(f func()) {
	if t, first := pin(); first {
		defer t.unpin()
	}
	f()
}

// Guarded runs body under a C++ guard, which the function guard makes from args and returns as its
// only result. The guard is made and destroyed on one thread, also if body panics.
func Guarded(guard *Func, body func(), args ...any) {
	Pinned(func() {
		c := guard.Begin()
		for _, arg := range args {
			c.Value(arg)
		}
		c.Run()
		if c.word() == tagObject {
			defer releaseOne(uintptr(c.word()))
		}
		c.End()
		body()
	})
}

var serial = NewFunc("threads.serial")

// Serial runs f with its kernels on the calling thread alone, as suits a loader's workers.
func Serial(f func()) { Guarded(serial, f) }

// Scope runs f, and then frees the tensors that this goroutine made in it. Those that f passes to
// spare move outward instead: to the enclosing scope, or to the garbage collector.
func Scope(f func(s Spare)) {
	t, first := pin()
	if first {
		defer t.unpin()
	}
	outer, start := t.start, len(t.owned)
	t.start = start
	t.depth++
	defer func() {
		t.depth--
		end := min(t.start, len(t.owned))
		t.start = outer
		t.freeFrom(end)
		if t.depth == 0 {
			t.keepAll()
		}
	}()
	f(Spare{t})
}

// Spare moves tensors out of the scope that it was given to.
type Spare struct{ thread *thread }

// Tensor spares x if the scope owns it.
func (s Spare) Tensor(x *Tensor) {
	t := s.thread
	for i := len(t.owned) - 1; i >= t.start; i-- { // a result is usually the last one made
		if t.owned[i] == x {
			t.owned[i], t.owned[t.start] = t.owned[t.start], x
			t.start++
			return
		}
	}
}

func (t *thread) adopt(x *Tensor) {
	// A long scope that frees its tensors by hand must not pile up their shells.
	if size := len(t.owned); size == cap(t.owned) && size-t.start >= 1024 {
		live := slices.DeleteFunc(t.owned[t.start:], func(x *Tensor) bool { return x.handle.state.Load()&scoped == 0 })
		t.owned = slices.Grow(t.owned[:t.start+len(live)], len(live))
	}
	x.handle.state.Store(alive | scoped)
	t.owned = append(t.owned, x)
}

// freeFrom frees owned[start:] with one native call.
func (t *thread) freeFrom(start int) {
	garbage := t.garbage[:0]
	t.garbage = nil // a destructor may call back into Go and open a scope
	for _, x := range t.owned[start:] {
		if x.handle.disown(alive | scoped) {
			garbage = append(garbage, x.handle.address)
		}
	}
	clear(t.owned[start:])
	t.owned = t.owned[:start]
	if len(garbage) > 0 {
		releaseMany(garbage)
		liveTensors.Add(-int64(len(garbage)))
	}
	t.garbage = garbage
}

// keepAll gives the garbage collector what the outermost scope spared.
func (t *thread) keepAll() {
	for _, x := range t.owned {
		_ = x.handle.keep() // fails only if it was freed by hand
	}
	clear(t.owned)
	t.owned, t.start = t.owned[:0], 0
}
