package native

import (
	"runtime"
	"sync"
)

// Call is one call being made: Begin, the arguments in order, Run, the results in order, End.
type Call struct {
	function  *Func
	args      []uint64
	data      []byte
	held      []*handle
	callbacks []uintptr
	err       error // the first bad argument

	reply   *reply
	results []uint64 // those not read yet
	local   *local   // nil unless the goroutine is in a scope or a mode
	made    bool     // whether a result is a tensor
}

var calls = sync.Pool{New: func() any { return &Call{reply: new(reply)} }}

// Begin starts a call of f.
func (f *Func) Begin() *Call {
	c := calls.Get().(*Call)
	c.function = f
	return c
}

// Run makes the call. If that fails, it ends the call and panics with a *torch.Error.
func (c *Call) Run() {
	if err := c.try(); err != nil {
		c.End()
		panic(err)
	}
}

// End finishes a call whose results have all been read.
func (c *Call) End() {
	c.letGo()
	for _, id := range c.callbacks {
		forget(id) // the shim never saw them
	}
	made, caller, cpuBytes := c.made, c.local, c.reply.cpuBytes()
	*c = Call{args: c.args[:0], held: c.held, reply: c.reply}
	calls.Put(c)
	if made {
		if caller != nil {
			caller.followCollections()
		}
		collectIfDue(cpuBytes)
	}
}

func (c *Call) try() error {
	f := c.function
	address, err := f.resolve()
	if err != nil {
		return binding.Error(err)
	}
	if err = c.err; err == nil {
		if f.operator {
			enterKernels()
			defer kernels.leave()
		}
		err = c.send(address)
	}
	if err != nil {
		return binding.Error(f.wrap(err))
	}
	return nil
}

func (c *Call) send(address uintptr) error {
	if observe := observer.Load(); observe != nil && address != 0 {
		if err := (*observe)(c.describe()); err != nil {
			return err
		}
	}
	roaming := roamer()
	if roaming != nil && !roaming.pinned && len(roaming.modes) > 0 {
		roaming.pin()
		defer roaming.unpin()
		roaming.setModes()
	}
	c.callbacks = nil
	results, status := c.reply.invoke(address, c.args, c.data)
	if status == outOfMemory || status == outOfMemoryUndone {
		collectEverything() // dead tensors may hold what is needed, now or when the program tries again
	}
	if status == outOfMemoryUndone {
		results, status = c.reply.invoke(address, c.args, c.data)
	}
	c.results, c.local = results, roaming
	if roaming == nil {
		c.local = pinnedAt(c.reply.token())
	}
	c.letGo()
	if status != succeeded {
		return panics.errorFor(c.NextString())
	}
	return nil
}

func (c *Call) letGo() {
	for i, h := range c.held {
		h.letGo()
		c.held[i] = nil
	}
	c.held = c.held[:0]
}

// kernels bounds the operators that run at once. Go starts a thread for each goroutine that is in a
// long native call, and never ends it.
var kernels = newGate(max(8, runtime.GOMAXPROCS(0)))

// enterKernels waits for a place, except in a callback. That has its thread already, and its caller may
// hold a lock for which the operators in every place are waiting.
func enterKernels() {
	if kernels.tryEnter() {
		return
	}
	if l := current(); l != nil && l.callbacks > 0 {
		kernels.barge()
	} else {
		kernels.enter()
	}
}
