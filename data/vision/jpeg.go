package vision

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"image"
	"image/jpeg"
	"slices"
	"sync"
)

// The markers of JPEG's segments.
const (
	progressiveFrame           = 0xc2
	huffmanTables              = 0xc4
	arithmeticFrame            = 0xc9
	arithmeticProgressiveFrame = 0xca
	startOfScan                = 0xda
	restartInterval            = 0xdd
	app1                       = 0xe1
)

// jpegSegment returns the content of the first segment before the scans that has this marker and starts so, or nil.
func jpegSegment(content []byte, marker byte, prefix []byte) []byte {
	for rest := after(content, 2); len(rest) >= 4; {
		if rest[0] != 0xff || rest[1] == 0xff || rest[1] == 0 { // decoders pass over such filling
			rest = rest[1:]
			continue
		}
		if rest[1] == startOfScan {
			break
		}
		size := int64(binary.BigEndian.Uint16(rest[2:]))
		if rest[1] == marker && bytes.HasPrefix(rest[4:], prefix) {
			return first(rest[4:], max(0, size-2))
		}
		rest = after(rest, 2+size)
	}
	return nil
}

// standardTables is a segment with the Huffman tables that the standard suggests, which Go's encoder writes.
var standardTables = sync.OnceValue(func() []byte {
	var file bytes.Buffer
	_ = jpeg.Encode(&file, image.NewRGBA(image.Rect(0, 0, 1, 1)), nil) // a buffer takes any write
	tables := jpegSegment(file.Bytes(), huffmanTables, nil)
	return append(binary.BigEndian.AppendUint16([]byte{0xff, huffmanTables}, uint16(2+len(tables))), tables...)
})

// withTables gives the standard Huffman tables to a JPEG that has none, as a webcam's frames do.
func withTables(content []byte) []byte {
	if jpegSegment(content, huffmanTables, nil) != nil {
		return content
	}
	return slices.Concat(content[:2], standardTables(), content[2:])
}

// explain names the kinds of sound JPEG that Go's decoder takes for damaged or unknown.
func explain(err error, format string, content []byte) error {
	const advice = "rewrite it without loss, by jpegtran -copy all"
	has := func(marker byte) bool { return format == "jpeg" && jpegSegment(content, marker, nil) != nil }
	switch {
	case has(arithmeticFrame), has(arithmeticProgressiveFrame):
		return fmt.Errorf("%w: it has arithmetic coding: %s", err, advice)
	case has(progressiveFrame) && has(restartInterval):
		return fmt.Errorf("%w: it is progressive with restart markers, which Go's decoder misreads if colour is subsampled: %s", err, advice)
	}
	return err
}
