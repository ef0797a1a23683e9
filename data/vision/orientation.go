package vision

import (
	"bytes"
	"encoding/binary"

	"github.com/gallop-ml/gallop/torch"
)

// upright undoes one of EXIF's eight orientations.
func upright(img *torch.Tensor, orientation int) *torch.Tensor {
	flips := map[int][]int{2: {2}, 3: {1, 2}, 4: {1}, 6: {2}, 7: {1, 2}, 8: {1}}[orientation]
	if 5 <= orientation && orientation <= 8 {
		img = img.Transpose(1, 2)
	}
	if flips == nil {
		return img
	}
	return img.Flip(flips...)
}

// orientation returns the value of that EXIF tag, or 0. Like a viewer, it takes damaged metadata for none.
func orientation(format string, content []byte) int {
	var exif []byte
	switch format {
	case "jpeg":
		exif = jpegSegment(content, app1, exifPrefix)
	case "png":
		exif = pngChunk(content, "eXIf")
	case "webp":
		exif = webpChunk(content, "EXIF")
	}
	return tiffOrientation(bytes.TrimPrefix(exif, exifPrefix))
}

var exifPrefix = []byte("Exif\x00\x00")

func tiffOrientation(tiff []byte) int {
	const entrySize, tag, short, long = 12, 0x112, 3, 4
	if len(tiff) < 8 {
		return 0
	}
	var order binary.ByteOrder = binary.BigEndian
	if tiff[0] == 'I' {
		order = binary.LittleEndian
	}
	directory := after(tiff, int64(order.Uint32(tiff[4:])))
	if len(directory) < 2 {
		return 0
	}
	for i := range min(int(order.Uint16(directory)), (len(directory)-2)/entrySize) {
		entry := directory[2+i*entrySize:]
		if order.Uint16(entry) != tag {
			continue
		}
		switch order.Uint16(entry[2:]) {
		case short:
			return int(order.Uint16(entry[8:]))
		case long:
			return int(order.Uint32(entry[8:]))
		}
	}
	return 0
}

func pngChunk(content []byte, name string) []byte {
	for rest := after(content, 8); len(rest) >= 8; {
		size := int64(binary.BigEndian.Uint32(rest))
		if string(rest[4:8]) == name {
			return first(rest[8:], size)
		}
		rest = after(rest, 8+size+4) // a checksum follows
	}
	return nil
}

func webpChunk(content []byte, name string) []byte {
	for rest := after(content, 12); len(rest) >= 8; {
		size := int64(binary.LittleEndian.Uint32(rest[4:]))
		if string(rest[:4]) == name {
			return first(rest[8:], size)
		}
		rest = after(rest, 8+size+size%2)
	}
	return nil
}

// first and after cut at a place that a file names, which may lie beyond its end.
func first(b []byte, n int64) []byte { return b[:min(n, int64(len(b)))] }
func after(b []byte, n int64) []byte { return b[min(n, int64(len(b))):] }
