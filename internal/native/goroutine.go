package native

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/gallop-ml/gallop/internal/goroutine"
)

// An operator takes no scope or mode as an argument, so each call must find those of its goroutine.
// There are two ways.
//
// A pinned goroutine is locked to a thread, on which it has left its token. Every reply carries the
// token back, so finding the goroutine is free. libtorch's modes, which are thread-local, simply stay
// set, and the thread keeps its OpenMP team warm. This is the way of all but the busiest programs.
//
// But a locked thread can run nothing else, and Go ends a process that has 10,000 threads. Making
// further goroutines wait for a thread would deadlock scopes that wait for each other. So past
// maxPinned a goroutine roams instead: it is found by its ID, and keeps a list of its modes, which it
// sets afresh around each call. That costs a microsecond or so for each mode and call, and no thread.
var maxPinned = max(64, 2*runtime.GOMAXPROCS(0))

// local is the state of a goroutine that is in a scope or a mode. No other goroutine touches it.
type local struct {
	token     uintptr // from 1
	pinned    bool
	callbacks int // how many it is inside
	scopes

	// These are for a goroutine that roams.
	id     goroutine.ID
	modes  []mode    // outermost first
	guards []uintptr // of those modes, while it is pinned for a moment
}

var locals struct {
	byToken atomic.Pointer[[]*local] // token - 1
	byID    sync.Map                 // those that roam
	roaming atomic.Int64             // how many do, so that a call can skip byID

	mu     sync.Mutex
	unused []*local
	pinned int // for the whole of their outermost scope or mode
}

// pinnedAt returns the goroutine that left a token on its thread, or nil for the token 0.
func pinnedAt(token uintptr) *local {
	if token == 0 {
		return nil
	}
	return (*locals.byToken.Load())[token-1]
}

// roamer returns the calling goroutine's state if it roams.
func roamer() *local {
	if locals.roaming.Load() == 0 {
		return nil
	}
	found, _ := locals.byID.Load(goroutine.Current())
	l, _ := found.(*local)
	return l
}

// current returns the calling goroutine's state, or nil if it is in no scope or mode.
func current() *local {
	if l := pinnedAt(threadToken()); l != nil { // no other goroutine can run on a thread that has a token
		return l
	}
	return roamer()
}

// enter returns the calling goroutine's state, and whether it is new. If so, the caller must leave.
func enter() (l *local, outermost bool) {
	if err := Load(); err != nil {
		panic(binding.Error(err))
	}
	if l := current(); l != nil {
		return l, false
	}
	l = newLocal()
	if l.id == nil {
		l.pin()
	} else {
		locals.byID.Store(l.id, l)
		locals.roaming.Add(1)
	}
	return l, true
}

func (l *local) leave() {
	if l.id == nil {
		l.unpin()
	} else {
		locals.byID.Delete(l.id)
		locals.roaming.Add(-1)
	}
	l.recycle()
}

// newLocal gives its result an ID if the goroutine must roam.
func newLocal() (l *local) {
	locals.mu.Lock()
	defer locals.mu.Unlock()
	if last := len(locals.unused) - 1; last >= 0 {
		l, locals.unused = locals.unused[last], locals.unused[:last]
	} else {
		var all []*local
		if known := locals.byToken.Load(); known != nil {
			all = *known
		}
		l = &local{token: uintptr(len(all) + 1)}
		locals.byToken.Store(new(append(all, l)))
	}
	if locals.pinned >= maxPinned {
		l.id = goroutine.Current()
	}
	if l.id == nil {
		locals.pinned++
	}
	return l
}

func (l *local) recycle() {
	locals.mu.Lock()
	defer locals.mu.Unlock()
	if l.id == nil {
		locals.pinned--
	}
	l.id = nil
	locals.unused = append(locals.unused, l)
}

// pin must not nest: iter.Pull aborts the process if the count of locks changes under it.
func (l *local) pin() {
	runtime.LockOSThread()
	setThreadToken(l.token)
	l.pinned = true
}

func (l *local) unpin() {
	l.unsetModes()
	l.pinned = false
	setThreadToken(0)
	runtime.UnlockOSThread()
}

// Pinned runs f with the goroutine locked to its thread, however many others are.
func Pinned(f func()) {
	l, outermost := enter()
	if outermost {
		defer l.leave()
	}
	if !l.pinned {
		l.pin()
		defer l.unpin()
		l.setModes()
	}
	f()
}
