package weights

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"unicode/utf8"

	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

const (
	metadataKey = "__metadata__"
	formatKey   = "format" // transformers wants this in the metadata
)

type safeDType struct {
	name  string
	dtype torch.DType
}

// safeDTypes is in the order of a file that Python writes: widest first, which aligns every tensor.
var safeDTypes = []safeDType{
	{"U64", torch.Uint64}, {"I64", torch.Int64}, {"F64", torch.Float64}, {"C64", torch.Complex64},
	{"F32", torch.Float32}, {"U32", torch.Uint32}, {"I32", torch.Int32},
	{"BF16", torch.BFloat16}, {"F16", torch.Float16}, {"U16", torch.Uint16}, {"I16", torch.Int16},
	{"F8_E5M2FNUZ", torch.Float8E5M2FNUZ}, {"F8_E4M3FNUZ", torch.Float8E4M3FNUZ}, {"F8_E8M0", torch.Float8E8M0FNU},
	{"F8_E4M3", torch.Float8E4M3FN}, {"F8_E5M2", torch.Float8E5M2}, {"I8", torch.Int8}, {"U8", torch.Uint8},
	{"F4", torch.Float4E2M1FNX2}, {"BOOL", torch.Bool},
}

func safeRank(dtype torch.DType) int {
	return slices.IndexFunc(safeDTypes, func(d safeDType) bool { return d.dtype == dtype })
}

// safetensorsWriter checks everything that can be known beforehand, and returns the function that
// writes the file.
func safetensorsWriter(ctx context.Context, list []*source, metadata map[string]string) (func(io.Writer) error, error) {
	list = slices.Clone(list)
	slices.SortStableFunc(list, func(a, b *source) int { return cmp.Compare(safeRank(a.dtype), safeRank(b.dtype)) })
	all, err := metadataWithTies(list, metadata)
	if err != nil {
		return nil, err
	}
	header := fmt.Appendf(make([]byte, 8), `{"%s":%s`, metadataKey, marshal(all, ""))
	var end int64
	for _, s := range list {
		rank, shape := safeRank(s.dtype), append([]int{}, s.shape...)
		if rank < 0 || s.dtype == torch.Float4E2M1FNX2 && len(shape) == 0 {
			return nil, fmt.Errorf("tensor %q: safetensors cannot hold %v%v: convert it, or save to a .pt file", s.name, s.dtype, shape)
		}
		if s.dtype == torch.Float4E2M1FNX2 { // the format counts numbers, and PyTorch counts pairs
			shape[len(shape)-1] *= 2
		}
		header = fmt.Appendf(header, `,%s:{"dtype":%q,"shape":%s,"data_offsets":[%d,%d]}`,
			marshal(s.name, ""), safeDTypes[rank].name, marshal(shape, ""), end, end+s.size)
		end += s.size
	}
	header = append(header, '}')
	for len(header)%8 != 0 {
		header = append(header, ' ')
	}
	if len(header)-8 > tensorfile.MaxHeader {
		return nil, tensorfile.OverLimit("the header would be oversized: %d bytes, and the limit is %d", len(header)-8, tensorfile.MaxHeader)
	}
	binary.LittleEndian.PutUint64(header, uint64(len(header)-8))
	return func(w io.Writer) error {
		if _, err := w.Write(header); err != nil {
			return err
		}
		for _, s := range list {
			if err := s.writeTo(ctx, w); err != nil {
				return err
			}
		}
		return nil
	}, nil
}

func metadataWithTies(list []*source, metadata map[string]string) (map[string]string, error) {
	all := map[string]string{formatKey: "pt"}
	stored := map[string]bool{}
	for _, s := range list {
		if s.name == metadataKey || slices.Contains(s.tied, metadataKey) || slices.Contains(s.tied, formatKey) {
			return nil, fmt.Errorf("safetensors reserves the name %q, and %q for a tied tensor: rename it", metadataKey, formatKey)
		}
		stored[s.name] = true
		for _, name := range s.tied {
			if _, clash := metadata[name]; clash {
				return nil, fmt.Errorf("the metadata key %q is the name of a tied tensor: rename it", name)
			}
			all[name] = s.name
		}
	}
	for key, value := range metadata {
		switch {
		case !utf8.ValidString(key) || !utf8.ValidString(value):
			return nil, fmt.Errorf("the metadata under %q is not valid UTF-8", key)
		case key != formatKey && stored[value] && !stored[key]:
			return nil, fmt.Errorf("the metadata %q: %q would load as a tied tensor, since its value names one: change the value", key, value)
		}
		all[key] = value
	}
	return all, nil
}

func parseSafetensors(r io.ReaderAt, size int64, length uint64) (*contents, error) {
	switch {
	case length > tensorfile.MaxHeader:
		return nil, tensorfile.OverLimit("its header is oversized: %d bytes, and the limit is %d", length, tensorfile.MaxHeader)
	case int64(length) > size-8:
		return nil, tensorfile.Truncated("its header needs %d bytes, and it has %d", length+8, size)
	}
	header := make([]byte, length)
	if err := tensorfile.ReadAt(r, header, 8); err != nil {
		return nil, err
	}
	if err := checkJSON("its header", header); err != nil {
		return nil, err
	}
	c := &contents{format: Safetensors, metadata: map[string]string{}}
	views := map[string]any{}
	end := 8 + int64(length)
	err := eachMember("its header", header, func(name string, value json.RawMessage) error {
		if name == metadataKey {
			return parseMetadata(value, c.metadata)
		}
		b, err := parseEntry(value, end)
		if err != nil {
			return fmt.Errorf("tensor %.200q: %w", name, err)
		}
		b.Name = fmt.Sprintf("tensor %.200q", name)
		views[name] = b.Views[0]
		c.blocks = append(c.blocks, b)
		return nil
	})
	if err != nil {
		return nil, err
	}
	tensorfile.SortBlocks(c.blocks)
	for _, b := range c.blocks {
		if b.Start != end {
			return nil, tensorfile.Damaged("%s starts at byte %d, but what is before it ends at %d", b.Name, b.Start, end)
		}
		end += b.Size
	}
	switch {
	case end > size:
		return nil, tensorfile.Truncated("its tensors need %d bytes, and it has %d", end, size)
	case end < size:
		return nil, tensorfile.Damaged("it is oversized: %d bytes follow its last tensor", size-end)
	}
	restoreTies(views, c.metadata)
	c.root = views
	return c, nil
}

func parseMetadata(object json.RawMessage, metadata map[string]string) error {
	if string(object) == "null" {
		return nil
	}
	return eachMember("its metadata", object, func(key string, value json.RawMessage) error {
		text, ok := stringOf(value)
		if !ok {
			return tensorfile.Damaged("its metadata under %.200q is not a string", key)
		}
		metadata[key] = text
		return nil
	})
}

func parseEntry(object json.RawMessage, dataStart int64) (*tensorfile.Block, error) {
	fields := map[string]json.RawMessage{}
	err := eachMember("its entry", object, func(key string, value json.RawMessage) error {
		fields[key] = value
		return nil
	})
	if err != nil {
		return nil, err
	}
	name, hasName := stringOf(fields["dtype"])
	shape, hasShape := intsOf(fields["shape"])
	offsets, _ := intsOf(fields["data_offsets"])
	if !hasName || !hasShape || len(offsets) != 2 {
		return nil, tensorfile.Damaged("its entry needs a dtype, a shape and two data_offsets, but is %.200q", []byte(object))
	}
	rank := slices.IndexFunc(safeDTypes, func(d safeDType) bool { return d.name == name })
	if rank < 0 {
		return nil, tensorfile.Unsupported("PyTorch has no dtype %.40q", name)
	}
	dtype := safeDTypes[rank].dtype
	if dtype == torch.Float4E2M1FNX2 {
		if len(shape) == 0 || shape[len(shape)-1]%2 != 0 {
			return nil, tensorfile.Unsupported("PyTorch needs an even last dimension for F4")
		}
		shape[len(shape)-1] /= 2
	}
	size, err := tensorfile.ByteSize(dtype, shape)
	if err != nil {
		return nil, err
	}
	if from, to := int64(offsets[0]), int64(offsets[1]); from < 0 || from > tensorfile.MaxBytes || to != from+size {
		return nil, tensorfile.Damaged("%v%v needs %d bytes, but its data_offsets are %v", dtype, shape, size, offsets)
	}
	b := &tensorfile.Block{DType: dtype, Start: dataStart + int64(offsets[0]), Size: size}
	b.Views = []*tensorfile.View{{Block: b, Shape: shape}}
	return b, nil
}

// restoreTies moves each metadata entry whose value names a stored tensor to views.
func restoreTies(views map[string]any, metadata map[string]string) {
	ties := map[string]any{}
	for name, target := range metadata {
		if name != formatKey && views[name] == nil && views[target] != nil {
			ties[name] = views[target]
		}
	}
	for name, v := range ties {
		views[name] = v
		delete(metadata, name)
	}
}
