package turbo

import (
	"slices"
	"sync"
)

// buffers spares each image the cost of clearing and collecting its pixels.
var buffers = sync.Pool{New: func() any { return new([]byte) }}

func borrow(size int) *[]byte {
	buffer := buffers.Get().(*[]byte)
	*buffer = slices.Grow((*buffer)[:0], size)[:size]
	return buffer
}
