//go:build !amd64 && !arm64

package goroutine

// Current returns nil, as goroutines cannot be told apart on this kind of processor.
func Current() ID { return nil }
