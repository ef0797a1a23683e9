package weights

import (
	"bytes"
	"encoding/binary"
	"io"
	"strings"

	"github.com/gallop-ml/gallop/internal/tensorfile"
)

const (
	byteOrderMark = "\xef\xbb\xbf"
	jsonSpace     = " \t\r\n"
	legacyMagic   = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
	resaveAdvice  = "in Python, load it and save its state_dict() with safetensors or torch.save"
)

var errIndex = tensorfile.Unsupported("it is JSON: if it is the index of shards, give its location to Load")

// parse tells a file's format from its first bytes, and reads all of it but the tensors' elements.
func parse(r io.ReaderAt, size int64) (*contents, error) {
	if size <= 0 {
		return nil, tensorfile.Truncated("it is empty")
	}
	head := make([]byte, min(size, 512))
	if err := tensorfile.ReadAt(r, head, 0); err != nil {
		return nil, err
	}
	var length uint64
	opensJSON := len(head) > 8 && strings.IndexByte("{"+jsonSpace, head[8]) >= 0
	if len(head) >= 8 {
		length = binary.LittleEndian.Uint64(head)
	}
	// A header's length can start with the same bytes as any other format, but ends in zeros.
	if length>>32 == 0 && opensJSON {
		return parseSafetensors(r, size, length)
	}
	if bytes.HasPrefix(head, []byte("PK\x03\x04")) {
		return parseArchive(r, size)
	}
	if size <= 8 {
		return nil, tensorfile.Truncated("it has only %d bytes", size)
	}
	if err := otherKind(string(head)); err != nil {
		return nil, err
	}
	switch {
	case bytes.HasPrefix(head[8:], []byte(`{"`)):
		return parseSafetensors(r, size, length)
	case length == 0:
		return nil, tensorfile.Damaged("it starts with zeros, as after a write or download that did not finish")
	case length>>32 == 0 && int64(length) <= size-8:
		return nil, tensorfile.Damaged("its header is not a JSON object")
	}
	return nil, tensorfile.Unsupported("it is not safetensors, a torch.save file or a JSON index, or its start is damaged: it begins with %.16q", head)
}

// otherKind names the files that are often mistaken for weights.
func otherKind(head string) error {
	text := strings.TrimLeft(strings.TrimPrefix(head, byteOrderMark), jsonSpace)
	switch {
	case strings.HasPrefix(head, "\x80") && strings.Contains(head[:min(len(head), 32)], legacyMagic),
		strings.HasPrefix(head[min(len(head), 257):], "ustar") && strings.Contains(head, "PaxHeader"):
		return tensorfile.Unsupported("it has the legacy format of PyTorch before 1.6: " + resaveAdvice)
	case len(head) > 1 && head[0] == 0x80 && head[1] >= 2 && head[1] <= 5:
		return tensorfile.Unsupported("it is a bare pickle, and not a torch.save file: " + resaveAdvice)
	case strings.HasPrefix(head, "GGUF"), strings.HasPrefix(head, "\x89HDF"), strings.HasPrefix(head, "\x93NUMPY"):
		return tensorfile.Unsupported("it is a GGUF, HDF5 or NumPy file: convert it to safetensors")
	case strings.HasPrefix(head, "\xff\xfe"), strings.HasPrefix(head, "\xfe\xff"):
		return tensorfile.Unsupported("it is text in UTF-16: if it is the index of shards, save it as UTF-8")
	case strings.HasPrefix(text, "{") && !strings.Contains(text, "\x00"):
		return errIndex
	}
	return tensorfile.BadDownload(head)
}
