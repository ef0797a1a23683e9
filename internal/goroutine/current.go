//go:build amd64 || arm64

package goroutine

// Current returns the calling goroutine's ID.
func Current() ID
