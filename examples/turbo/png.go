package turbo

// #cgo LDFLAGS: -ldeflate
// #include <libdeflate.h>
import "C"

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"unsafe"

	"github.com/gallop-ml/gallop/torch"
)

const pngSignature = "\x89PNG\r\n\x1a\n"

// decodePNG takes 8-bit grey and RGB, with or without alpha, that is not interlaced. It does without libpng, which is
// no faster than Pillow.
func decodePNG(content []byte) (*torch.Tensor, error) {
	compressed := borrow(0)
	defer buffers.Put(compressed)
	header := readChunks(content, compressed)
	if len(header) != 13 || len(*compressed) == 0 {
		return nil, errors.ErrUnsupported
	}
	width, height := int(binary.BigEndian.Uint32(header)), int(binary.BigEndian.Uint32(header[4:]))
	depth, interlace := header[8], header[12]
	channels := map[byte]int{0: 1, 2: 3, 4: 2, 6: 4}[header[9]]
	if depth != 8 || interlace != 0 || channels == 0 || width == 0 || height == 0 {
		return nil, errors.ErrUnsupported
	}
	stride := 1 + width*channels // each row starts with its filter
	rows, rgb := borrow(height*stride), borrow(3*width*height)
	defer buffers.Put(rows)
	defer buffers.Put(rgb)
	if !inflate(*rows, *compressed) {
		return nil, errors.ErrUnsupported
	}
	above := make([]byte, stride-1)
	for y := range height {
		filter, row := (*rows)[y*stride], (*rows)[y*stride+1:(y+1)*stride]
		if !unfilter(filter, row, above, channels) {
			return nil, errors.ErrUnsupported
		}
		toRGB((*rgb)[3*y*width:], row, channels)
		above = row
	}
	return torch.FromSlice(*rgb, height, width, 3), nil
}

// readChunks collects the compressed rows, and returns the header. That is nil if the file is damaged.
func readChunks(content []byte, compressed *[]byte) (header []byte) {
	for rest := content[len(pngSignature):]; len(rest) >= 12; {
		size := int(binary.BigEndian.Uint32(rest))
		if size > len(rest)-12 || crc32.ChecksumIEEE(rest[4:8+size]) != binary.BigEndian.Uint32(rest[8+size:]) {
			return nil
		}
		switch string(rest[4:8]) {
		case "IHDR":
			if header != nil { // only the first one's size has been checked
				return nil
			}
			header = rest[8 : 8+size]
		case "IDAT":
			*compressed = append(*compressed, rest[8:8+size]...)
		case "IEND":
			return header
		}
		rest = rest[12+size:]
	}
	return nil
}

// inflate reports whether the zlib stream is sound, and fills out exactly.
func inflate(out, in []byte) bool {
	state := C.libdeflate_alloc_decompressor()
	if state == nil {
		return false
	}
	defer C.libdeflate_free_decompressor(state)
	from, to := unsafe.Pointer(&in[0]), unsafe.Pointer(&out[0])
	return C.libdeflate_zlib_decompress(state, from, C.size_t(len(in)), to, C.size_t(len(out)), nil) == C.LIBDEFLATE_SUCCESS
}

func toRGB(rgb, row []byte, channels int) {
	if channels == 3 {
		copy(rgb, row)
		return
	}
	step := channels / 3 // from red to green, which in grey are one
	for x := range len(row) / channels {
		at := x * channels
		rgb[3*x], rgb[3*x+1], rgb[3*x+2] = row[at], row[at+step], row[at+2*step]
	}
}
