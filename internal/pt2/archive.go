// Package pt2 reads the archive that torch.export.save writes: a zip of a graph in JSON, and of raw tensors.
// It only decodes, and needs no runtime. Whether the graph makes sense is for package export to say.
package pt2

import (
	"bytes"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/tensorfile"
)

// Archive is all of a file but its tensors' elements.
type Archive struct {
	Program
	Tensors  map[string]Tensor // parameters, buffers and constants
	Blocks   []*tensorfile.Block
	Checksum uint32 // of the tensors' checksums
}

// Tensor is a stored tensor. Tied ones have one View.
type Tensor struct {
	*tensorfile.View
	RequiresGrad bool
	Device       Device
}

const (
	programRecord = "models/model.json"
	againAdvice   = "export the model again, and write it with torch.export.save of PyTorch 2.10 or later"
	// slack is how much more memory than their file tensors may take, as expanded views do.
	slack = 1 << 30
)

// Read parses the size bytes of a file.
func Read(r io.ReaderAt, size int64) (*Archive, error) {
	if size <= 0 {
		return nil, tensorfile.Truncated("it is empty")
	}
	head := make([]byte, min(size, 512))
	if err := tensorfile.ReadAt(r, head, 0); err != nil {
		return nil, err
	}
	if !bytes.HasPrefix(head, []byte("PK\x03\x04")) {
		if err := tensorfile.BadDownload(string(head)); err != nil {
			return nil, err
		}
		return nil, tensorfile.Unsupported("it is not a zip archive, so torch.export.save did not write it: it begins with %.16q", head)
	}
	a := &Archive{Tensors: map[string]Tensor{}}
	if err := tensorfile.ReadZip(r, size, a.parse); err != nil {
		return nil, err
	}
	return a, a.checkMemory(size)
}

func (a *Archive) parse(z *tensorfile.Zip) error {
	if err := checkKind(z); err != nil {
		return err
	}
	if err := a.readProgram(z); err != nil {
		return err
	}
	s := shelf{z, map[string]*tensorfile.Block{}, map[tensorfile.SameView]*tensorfile.View{}}
	for _, kind := range []string{"weights", "constants"} {
		if err := s.read(kind, a.Tensors); err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.blocks)) {
		b := s.blocks[name]
		if len(b.Views) == 1 && isWhole(b.Views[0]) {
			b.Views[0].Strides = nil
		}
		a.Blocks = append(a.Blocks, b)
		a.Checksum = crc32.Update(a.Checksum, crc32.IEEETable, fmt.Append(nil, name, b.CRC))
	}
	tensorfile.SortBlocks(a.Blocks)
	return tensorfile.CheckApart(a.Blocks)
}

func checkKind(z *tensorfile.Zip) error {
	for name := range z.Names() {
		if strings.HasPrefix(name, "data/aotinductor/") && !z.Has(programRecord) {
			return tensorfile.Unsupported("it is machine code from AOTInductor, which cannot be trained: " +
				"write the exported program with torch.export.save, without compiling it")
		}
	}
	switch {
	case z.Has("constants.pkl"):
		return tensorfile.Unsupported("it is a TorchScript archive: export the original module with torch.export.export, and write it with torch.export.save")
	case z.Has("data.pkl"):
		return tensorfile.Unsupported("it is a torch.save file, which has no graph: read weights with package weights, or export the model with torch.export")
	case !z.Has("archive_format") || z.Has("data/weights/model.pt"):
		return tensorfile.Unsupported("it is not from torch.export.save, or has the format of an old PyTorch: " + againAdvice)
	case !z.Has(programRecord):
		return tensorfile.Unsupported("it has no record %s: %s", programRecord, againAdvice)
	}
	version, err := z.Read("archive_version")
	if err == nil && string(version) != "0" {
		return tensorfile.Unsupported("its archive format, %.20q, is newer than Gallop's: upgrade Gallop, or export with an older PyTorch", version)
	}
	return err
}

func (a *Archive) readProgram(z *tensorfile.Zip) error {
	text, err := z.Read(programRecord)
	if err != nil {
		return err
	}
	// The version comes first, since another one need not decode.
	var header struct {
		Schema struct{ Major, Minor int } `json:"schema_version"`
		Torch  string                     `json:"torch_version"`
	}
	if err := decode(programRecord, text, &header); err != nil {
		return err
	}
	if header.Schema.Major == schemaMajor {
		return decode(programRecord, text, &a.Program)
	}
	advice := againAdvice
	if header.Schema.Major > schemaMajor {
		advice = "upgrade Gallop, or export with an older PyTorch"
	}
	return tensorfile.Unsupported("PyTorch %.40q wrote it in schema %d.%d, and Gallop reads schema %d: %s",
		header.Torch, header.Schema.Major, header.Schema.Minor, schemaMajor, advice)
}

func decode(what string, text []byte, into any) error {
	// A short value can decode into a large struct. Each follows a comma or a bracket.
	if count := bytes.Count(text, []byte(",")) + bytes.Count(text, []byte("[")); count > tensorfile.MaxValues {
		return tensorfile.OverLimit("%s is oversized: it has about %d values, and the limit is %d", what, count, tensorfile.MaxValues)
	}
	if err := json.Unmarshal(text, into); err != nil {
		return tensorfile.Damaged("%s: %.300v", what, err)
	}
	return nil
}

func (a *Archive) checkMemory(fileSize int64) error {
	var total int64
	for _, b := range a.Blocks {
		for _, v := range b.Views {
			size, _ := tensorfile.ByteSize(b.DType, v.Shape) // checked when it was read
			total += size
			if total > 2*fileSize+slack {
				return tensorfile.OverLimit("its tensors are oversized: they would take far more than the file's %d bytes", fileSize)
			}
		}
	}
	return nil
}
