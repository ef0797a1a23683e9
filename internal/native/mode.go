package native

import "slices"

// mode sets one of a roaming goroutine's modes on the calling thread, as set does.
type mode func() (guard uintptr)

// set returns a C++ guard, which must be released on this thread, or 0 if none is needed.
func set(guard *Func, args ...any) uintptr {
	c := guard.Begin()
	for _, arg := range args {
		c.Value(arg)
	}
	c.Run()
	defer c.End()
	if c.word() != tagObject {
		return 0
	}
	return uintptr(c.word())
}

func unset(guard uintptr) {
	if guard != 0 {
		releaseOne(guard)
	}
}

// Guarded runs body under a C++ guard, which the function guard makes from args and returns as its
// only result. The guard is made and destroyed on one thread, also if body panics.
func Guarded(guard *Func, body func(), args ...any) {
	Pinned(func() {
		defer unset(set(guard, args...))
		body()
	})
}

// InMode is [Guarded] for a guard that only changes its thread's settings, and gathers no state of its
// own. Such a guard can be made again for each call, so body need not hold a thread.
func InMode(guard *Func, body func(), args ...any) {
	l, outermost := enter()
	if outermost {
		defer l.leave()
	}
	if l.pinned {
		defer unset(set(guard, args...))
	} else {
		Guarded(guard, func() {}, args...)       // a mode that cannot be set fails here, as on a pinned goroutine
		l.pushMode(guard, slices.Clone(args)...) // a copy, or a pinned goroutine's would be on the heap too
		defer func() { l.modes = l.modes[:len(l.modes)-1] }()
	}
	body()
}

func (l *local) pushMode(guard *Func, args ...any) {
	l.modes = append(l.modes, func() uintptr { return set(guard, args...) })
}

// setModes gives the thread of a roaming goroutine that has just been pinned the goroutine's modes.
func (l *local) setModes() {
	for _, m := range l.modes {
		l.guards = append(l.guards, m())
	}
}

func (l *local) unsetModes() {
	for _, guard := range slices.Backward(l.guards) {
		unset(guard)
	}
	l.guards = l.guards[:0]
}

var serial = NewFunc("threads.serial")

// Serial runs f with its kernels on the calling thread alone, as suits a loader's workers.
func Serial(f func()) { InMode(serial, f) }
