package native

import (
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

// panics carries the value of a callback's panic past libtorch, which passes on only text and may
// do so on another thread. The text has a mark by which the failing call finds the value again.
var panics panicLog

// maxUnclaimed bounds the panics whose exception libtorch swallowed.
const maxUnclaimed = 64

type panicLog struct {
	mu        sync.Mutex
	count     int
	unclaimed []markedPanic
}

type markedPanic struct {
	mark  string
	cause error
}

// describe returns the message of the C++ exception that stands for a panic.
func (l *panicLog) describe(p any) string {
	cause, _ := p.(error)
	text := fmt.Sprintf("a Go function that libtorch called panicked: %v", p)
	if _, bug := p.(interface{ RuntimeError() }); bug || cause == nil {
		text += "\n\n" + string(debug.Stack())
	}
	if cause == nil {
		return text
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.count++
	mark := fmt.Sprintf("[panic %d] ", l.count)
	if l.unclaimed = append(l.unclaimed, markedPanic{mark, cause}); len(l.unclaimed) > maxUnclaimed {
		l.unclaimed = slices.Delete(l.unclaimed, 0, 1)
	}
	return mark + text
}

// errorFor returns the error for the message of a C++ exception.
func (l *panicLog) errorFor(message string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, p := range l.unclaimed {
		if before, after, found := strings.Cut(message, p.mark); found {
			l.unclaimed = slices.Delete(l.unclaimed, i, i+1)
			return &panicError{before + after, p.cause}
		}
	}
	return errors.New(explained(message))
}

type panicError struct {
	message string
	cause   error
}

func (e *panicError) Error() string { return e.message }
func (e *panicError) Unwrap() error { return e.cause }
