package finite

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"slices"
)

// encoding says how a floating type of safetensors writes what is not finite.
type encoding struct {
	width    int    // in bytes
	infinity uint64 // the bits of +Inf, above which lie the NaNs; 0 if the type has none
	nans     []byte // of such a type
}

var encodings = map[string]encoding{
	"F64": {width: 8, infinity: 0x7ff << 52}, "F32": {width: 4, infinity: 0xff << 23}, "C64": {width: 4, infinity: 0xff << 23},
	"F16": {width: 2, infinity: 0x1f << 10}, "BF16": {width: 2, infinity: 0xff << 7}, "F8_E5M2": {width: 1, infinity: 0x1f << 2},
	"F8_E4M3": {width: 1, nans: []byte{0x7f, 0xff}}, "F8_E8M0": {width: 1, nans: []byte{0xff}},
	"F8_E4M3FNUZ": {width: 1, nans: []byte{0x80}}, "F8_E5M2FNUZ": {width: 1, nans: []byte{0x80}},
}

type fileEntry struct {
	DType   string
	Offsets [2]int64 `json:"data_offsets"`
}

// ScanFile is [Scan] for the tensors that a safetensors file stores. It reads the file from start to
// end, in little memory, and needs no runtime.
func ScanFile(file *io.SectionReader) (map[string]Kinds, error) {
	const maxHeader = 100_000_000
	var length uint64
	if err := binary.Read(file, binary.LittleEndian, &length); err != nil {
		return nil, err
	}
	if length > maxHeader {
		return nil, errors.New("it has no safetensors header")
	}
	header, err := io.ReadAll(io.LimitReader(file, int64(length)))
	if err != nil {
		return nil, err
	}
	var members map[string]json.RawMessage
	if err := json.Unmarshal(header, &members); err != nil {
		return nil, err
	}
	delete(members, "__metadata__")
	entries := make(map[string]fileEntry, len(members))
	for key, text := range members {
		var entry fileEntry
		if err := json.Unmarshal(text, &entry); err != nil {
			return nil, err
		}
		entries[key] = entry
	}
	byOffset := func(a, b string) int { return cmp.Compare(entries[a].Offsets[0], entries[b].Offsets[0]) }
	found, buffer := map[string]Kinds{}, make([]byte, min(1<<20, file.Size()))
	for _, key := range slices.SortedFunc(maps.Keys(entries), byOffset) {
		entry := entries[key]
		var kinds Kinds
		for at, end := entry.Offsets[0], entry.Offsets[1]; at < end; at += int64(len(buffer)) {
			chunk := buffer[:min(end-at, int64(len(buffer)))]
			if _, err := io.ReadFull(io.NewSectionReader(file, 8+int64(length)+at, end-at), chunk); err != nil {
				return nil, err
			}
			kinds |= encodings[entry.DType].scan(chunk)
		}
		if kinds&NaN != 0 {
			kinds = NaN
		}
		found[key] = kinds
	}
	return found, nil
}

func (e encoding) scan(data []byte) (kinds Kinds) {
	if e.infinity == 0 {
		if slices.ContainsFunc(e.nans, func(nan byte) bool { return slices.Contains(data, nan) }) {
			return NaN
		}
		return 0
	}
	sign := uint64(1) << (8*e.width - 1)
	top := byte(e.infinity >> (8*e.width - 8))
	for end := e.width; end <= len(data); end += e.width {
		if data[end-1]&top != top { // nearly always
			continue
		}
		var word [8]byte
		copy(word[:], data[end-e.width:end])
		switch bits := binary.LittleEndian.Uint64(word[:]); {
		case bits&^sign > e.infinity:
			kinds |= NaN
		case bits == e.infinity:
			kinds |= PlusInf
		case bits == e.infinity|sign:
			kinds |= MinusInf
		}
	}
	return kinds
}
