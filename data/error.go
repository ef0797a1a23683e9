package data

import (
	"fmt"
	"runtime/debug"

	"github.com/gallop-ml/gallop/torch"
)

// SampleError says which sample could not be loaded.
type SampleError struct {
	Index int // in the dataset, or the sample's place in the stream
	Err   error
}

func (e *SampleError) Error() string { return fmt.Sprintf("loading sample %d: %v", e.Index, e.Err) }

// Unwrap returns the cause.
func (e *SampleError) Unwrap() error { return e.Err }

// rowError is a collator's complaint about one row, which a loader traces to its sample.
type rowError struct {
	row     int
	problem string
}

func (e *rowError) Error() string { return fmt.Sprintf("row %d of the batch: %s", e.row, e.problem) }

func badRow(row int, format string, args ...any) error {
	return &rowError{row, fmt.Sprintf(format, args...)}
}

// catch turns a panic into an error. On a worker it would otherwise end the process, out of reach
// of the loop and of anything that the loop has deferred.
func catch(f func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = panicError(p)
		}
	}()
	return f()
}

// panicError must be called while the panicking stack is still there.
func panicError(p any) error {
	switch p := p.(type) {
	case *torch.Error:
		return p
	case error:
		return fmt.Errorf("panic: %w\n%s", p, debug.Stack())
	}
	return fmt.Errorf("panic: %v\n%s", p, debug.Stack())
}
