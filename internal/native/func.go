package native

import (
	"fmt"
	"strings"
	"sync/atomic"
)

// Func is a function of the shim or an operator of libtorch. It is looked up at its first call, so
// one that the runtime lacks costs nothing until then.
type Func struct {
	name     string
	params   string
	operator bool
	wrapper  bool
	address  atomic.Uintptr
}

// NewFunc names a function that csrc/src defines.
func NewFunc(name string) *Func { return &Func{name: name} }

// NewOp names an operator, such as "aten::add.Tensor". It takes arguments in its schema's order,
// then options.
func NewOp(name string) *Func { return &Func{name: name, operator: true} }

// NewWrapper names an operator whose positional arguments are the space-separated params, wherever
// the loaded schema has them. A result that is an argument written in place comes back as nil.
func NewWrapper(name, params string) *Func {
	return &Func{name: name, params: params, operator: true, wrapper: true}
}

// Call calls f, and panics with a *torch.Error if it fails.
func (f *Func) Call(args ...any) Values {
	results, err := f.Try(args...)
	if err != nil {
		panic(err)
	}
	return results
}

// Try calls f. Its error is a *torch.Error.
func (f *Func) Try(args ...any) (Values, error) {
	c := f.Begin()
	defer c.End()
	for _, arg := range args {
		c.Value(arg)
	}
	if err := c.try(); err != nil {
		return nil, err
	}
	return c.Rest(), nil
}

func (f *Func) resolve() (uintptr, error) {
	if address := f.address.Load(); address != 0 {
		return address, nil
	}
	if err := Load(); err != nil {
		return 0, err
	}
	firstCall.Do(startOpenMP)
	return f.lookUp()
}

func (f *Func) lookUp() (uintptr, error) {
	c := f.Begin()
	defer c.End()
	c.String(f.name)
	if f.wrapper {
		c.Value(strings.Fields(f.params))
	} else {
		c.none()
	}
	if err := c.send(0); err != nil {
		return 0, f.wrap(err)
	}
	address := uintptr(c.NextInt())
	f.address.Store(address)
	return address, nil
}

func (f *Func) wrap(cause error) error { return fmt.Errorf("%s: %w", f.name, cause) }

// Binding teaches this package the public types of package torch, which it cannot import.
type Binding struct {
	// Encode writes v, and reports whether it knew the type.
	Encode func(c *Call, v any) bool
	// Error makes the value that a failed call returns or panics with.
	Error func(cause error) error
}

var binding = Binding{
	Encode: func(*Call, any) bool { return false },
	Error:  func(cause error) error { return cause },
}

// Bind is called once, while package torch is initialised.
func Bind(b Binding) { binding = b }

// Fail panics with a *torch.Error. It is how code under package torch refuses bad arguments.
func Fail(format string, args ...any) { panic(binding.Error(fmt.Errorf(format, args...))) }
