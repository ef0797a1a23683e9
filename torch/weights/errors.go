package weights

import (
	"errors"
	"fmt"
)

// Why a file was refused. Test with [errors.Is]; the message has the details. A failure to reach or
// read the file is none of these.
var (
	// ErrDamaged is for a file that is truncated or corrupt.
	ErrDamaged = errors.New("damaged file")
	// ErrUnsupported is for another kind of file, such as a Git LFS pointer or a pickled model.
	ErrUnsupported = errors.New("unsupported file")
	// ErrLimit is for a file or value that is too large or too deeply nested.
	ErrLimit = errors.New("over a limit")
)

// The limits on what describes tensors. The tensors themselves may be of any size.
const (
	maxHeader = 100_000_000 // bytes of a header, index or pickle; the same as Python's safetensors
	maxValues = 5_000_000   // instructions in a pickle, and values that they unfold into
	maxDepth  = 100         // containers inside one another
	maxDims   = 64          // of a tensor
)

func damaged(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrDamaged, fmt.Sprintf(format, args...))
}

func truncated(format string, args ...any) error {
	return damaged("it is truncated: %s; copy or download it again", fmt.Sprintf(format, args...))
}

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrUnsupported, fmt.Sprintf(format, args...))
}

func overLimit(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrLimit, fmt.Sprintf(format, args...))
}

func tooDeep() error { return overLimit("it is nested too deeply: the limit is %d levels", maxDepth) }
