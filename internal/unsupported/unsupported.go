// Package unsupported makes the errors for what Gallop does not implement.
package unsupported

import (
	"errors"
	"fmt"
)

// Errorf is [fmt.Errorf] for an error that also matches [errors.ErrUnsupported], without saying so in its message.
func Errorf(format string, args ...any) error { return refusal{fmt.Errorf(format, args...)} }

type refusal struct{ error }

func (r refusal) Unwrap() []error { return []error{r.error, errors.ErrUnsupported} }
