// Package readback reads a few numbers from a GPU without waiting for it.
package readback

import (
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
)

// Copy is a tensor that is being copied from a GPU, while the host goes on. Its methods panic as
// tensor arithmetic does.
type Copy struct {
	pinned *torch.Tensor
	copied cuda.Event
}

// Start queues the copy.
func Start(numbers *torch.Tensor) *Copy {
	c := &Copy{pinned: numbers.To(torch.CPU, torch.Arg("non_blocking", true)).Keep()}
	c.copied = must(must(cuda.CurrentStream(numbers.Device())).Record())
	return c
}

// Arrived reports whether [Copy.Values] would return at once.
func (c *Copy) Arrived() bool { return must(c.copied.Done()) }

// Values waits for the numbers if they have not arrived.
func (c *Copy) Values() []float64 {
	if !c.Arrived() {
		must(0, c.copied.Synchronize())
	}
	return torch.ToSlice[float64](c.pinned)
}

// Free releases a copy, which may be nil.
func (c *Copy) Free() {
	if c != nil {
		c.pinned.Free()
	}
}

// must is for calls whose error is a *torch.Error, inside a [torch.Try].
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
