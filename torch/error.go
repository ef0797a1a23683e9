package torch

import (
	"fmt"

	"github.com/pkg/errors"
)

// Error is what tensor operations panic with. Printing it with %+v adds the Go stack.
type Error struct {
	cause error // with the stack
}

func newError(cause error) error { return &Error{errors.WithStack(cause)} }

func (e *Error) Error() string { return fmt.Sprint(e.cause) }

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.cause }

// Format implements [fmt.Formatter].
func (e *Error) Format(s fmt.State, verb rune) {
	_, _ = fmt.Fprintf(s, fmt.FormatString(s, verb), e.cause)
}

// Try runs f, and returns the [*Error] that it panicked with, if any. Other panics pass through.
func Try(f func()) (err error) {
	defer func() {
		switch p := recover().(type) {
		case nil:
		case *Error:
			err = p
		default:
			panic(p)
		}
	}()
	f()
	return nil
}
