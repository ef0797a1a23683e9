package turbo

// #cgo LDFLAGS: -lturbojpeg
// #include <turbojpeg.h>
import "C"

import (
	"errors"

	"github.com/gallop-ml/gallop/torch"
)

// decodeJPEG fails on CMYK, which the library does not convert.
func decodeJPEG(content []byte) (*torch.Tensor, error) {
	handle := C.tjInitDecompress()
	if handle == nil {
		return nil, errors.ErrUnsupported
	}
	defer C.tjDestroy(handle)
	source, size := (*C.uchar)(&content[0]), C.ulong(len(content))
	var width, height, sampling, colors C.int
	if C.tjDecompressHeader3(handle, source, size, &width, &height, &sampling, &colors) != 0 || width < 1 || height < 1 {
		return nil, errors.ErrUnsupported
	}
	rgb := borrow(3 * int(width) * int(height))
	defer buffers.Put(rgb)
	// The library only warns of a file that is cut short, and would fill the rest with grey.
	if C.tjDecompress2(handle, source, size, (*C.uchar)(&(*rgb)[0]), width, 0, height, C.TJPF_RGB, C.TJFLAG_STOPONWARNING) != 0 {
		return nil, errors.ErrUnsupported
	}
	return torch.FromSlice(*rgb, int(height), int(width), 3), nil
}
