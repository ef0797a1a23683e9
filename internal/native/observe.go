package native

import (
	"strings"
	"sync/atomic"
	"unsafe"
)

// Observed is a call that is about to be made.
type Observed struct {
	Name   string
	Params []string // as given to [NewWrapper]
	// Args holds the values that [Values] lists, and [Option]. Tensors are the caller's own, and
	// objects and callbacks are nil.
	Args Values
}

// Option is a named argument of an [Observed] call.
type Option struct {
	Name  string
	Value any
}

var observer atomic.Pointer[func(Observed) error]

// Observe shows tests every call that any goroutine makes until stop is called. An error from
// observe fails the call before it reaches the shim.
func Observe(observe func(Observed) error) (stop func()) {
	observer.Store(&observe)
	return func() { observer.Store(nil) }
}

// describe reads back the words that the shim is about to get.
func (c *Call) describe() Observed {
	in := Call{results: c.args}
	seen := Observed{Name: c.function.name, Params: strings.Fields(c.function.params)}
	for len(in.results) > 0 {
		seen.Args = append(seen.Args, in.nextArgument(c.held))
	}
	return seen
}

func (c *Call) nextArgument(held []*handle) any {
	switch c.results[0] & 0xff {
	case tagTensor:
		address := uintptr(c.NextInt())
		for _, h := range held {
			if h.address == address {
				return (*Tensor)(unsafe.Pointer(h))
			}
		}
		return nil
	case tagObject, tagCallback:
		c.NextInt()
		return nil
	case tagNamed:
		c.word()
		name := c.NextString()
		return Option{name, c.nextArgument(held)}
	case tagList:
		list := make(Values, c.word()>>8)
		for i := range list {
			list[i] = c.nextArgument(held)
		}
		return list
	}
	return c.Next()
}
