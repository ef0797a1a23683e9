// Package tensorfile has what the readers of weight files and of exported models share: PyTorch's zip
// archives, the checked reading of a tensor's elements, and the kinds of error.
package tensorfile

import (
	"errors"
	"fmt"
	"strings"
)

// Package weights exports these, and says what they mean.
var (
	ErrDamaged     = errors.New("damaged file")
	ErrUnsupported = errors.New("unsupported file")
	ErrLimit       = errors.New("over a limit")
)

// The limits on what describes tensors. The tensors themselves may be of any size.
const (
	MaxHeader = 100_000_000 // bytes of a header, index or pickle; the same as Python's safetensors
	MaxValues = 5_000_000   // instructions in a pickle, and values that they unfold into
	MaxDepth  = 100         // containers inside one another
	MaxDims   = 64          // of a tensor
)

// Damaged returns an [ErrDamaged].
func Damaged(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrDamaged, fmt.Sprintf(format, args...))
}

// Truncated returns an [ErrDamaged] for a file that ends too soon.
func Truncated(format string, args ...any) error {
	return Damaged("it is truncated: %s; copy or download it again", fmt.Sprintf(format, args...))
}

// Unsupported returns an [ErrUnsupported].
func Unsupported(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrUnsupported, fmt.Sprintf(format, args...))
}

// OverLimit returns an [ErrLimit].
func OverLimit(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrLimit, fmt.Sprintf(format, args...))
}

// TooDeep returns the error for passing [MaxDepth].
func TooDeep() error { return OverLimit("it is nested too deeply: the limit is %d levels", MaxDepth) }

// BadDownload names what often arrives in place of a model, from a file's first 512 bytes, or returns nil.
func BadDownload(head string) error {
	text := strings.ToLower(strings.TrimLeft(head, "\ufeff \t\r\n"))
	switch {
	case strings.HasPrefix(text, "version https://git-lfs"):
		return Unsupported(`it is a Git LFS pointer, and not the weights: run "git lfs pull" in its repository`)
	case strings.HasPrefix(head[min(len(head), 257):], "ustar"), strings.HasPrefix(head, "\x1f\x8b"):
		return Unsupported("it is a tar or gzip archive: unpack it first")
	case strings.HasPrefix(text, "<!doctype"), strings.HasPrefix(text, "<html"), strings.HasPrefix(text, "<?xml"):
		return Unsupported("it is a web page: the download went wrong")
	}
	return nil
}
