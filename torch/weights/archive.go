package weights

import (
	"archive/zip"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"strconv"
	"strings"

	"github.com/gallop-ml/gallop/internal/pickle"
)

// archive is the zip file that torch.save writes: a pickle, and a record for each tensor's memory.
type archive struct {
	r       *watchedReader
	size    int64
	records map[string]*zip.File // by name below the root folder
}

func parseArchive(r io.ReaderAt, size int64) (*contents, error) {
	a := &archive{r: &watchedReader{ReaderAt: r}, size: size, records: map[string]*zip.File{}}
	c, err := a.parse()
	if err != nil {
		return nil, cmp.Or(a.r.failure, err)
	}
	return c, nil
}

func (a *archive) parse() (*contents, error) {
	if err := a.readDirectory(); err != nil {
		return nil, err
	}
	switch {
	case a.records["constants.pkl"] != nil:
		return nil, unsupported("it is a TorchScript archive: in Python, open it with torch.jit.load and save its state_dict()")
	case a.records["archive_format"] != nil:
		return nil, unsupported("it is a program from torch.export: " + resaveAdvice)
	case a.records["data.pkl"] == nil:
		return nil, unsupported("it is a zip archive with no data.pkl, so torch.save did not write it")
	}
	if a.records["byteorder"] != nil {
		if order, err := a.read("byteorder"); err != nil {
			return nil, err
		} else if string(order) != "little" {
			return nil, unsupported("its byte order is %.20q, and only little-endian files can be read", order)
		}
	}
	data, err := a.read("data.pkl")
	if err != nil {
		return nil, err
	}
	c, err := unpickle(data, a.block)
	if err != nil {
		return nil, err
	}
	sortBlocks(c.blocks)
	var end int64
	for _, b := range c.blocks {
		if b.inline != nil {
			continue
		}
		if b.start < end { // or a small file could fill any memory
			return nil, damaged("%s overlaps the one before it", b.name)
		}
		end = b.start + b.size
	}
	return c, nil
}

func (a *archive) readDirectory() error {
	directory, err := zip.NewReader(a.r, a.size)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) {
		return truncated("the directory that ends a zip archive is missing or unreadable")
	}
	var root string
	for i, file := range directory.File {
		folder, name, _ := strings.Cut(file.Name, "/")
		if i == 0 {
			root = folder
		}
		if folder != root || name == "" {
			continue
		}
		if a.records[name] != nil {
			return damaged("it has two records named %.200q", name)
		}
		a.records[name] = file
	}
	return nil
}

// block finds a record's bytes.
func (a *archive) block(name string) (*block, error) {
	file, label := a.records[name], fmt.Sprintf("record %.200q", name)
	if file == nil {
		return nil, damaged("%s is missing", label)
	}
	if file.Method != zip.Store {
		return nil, unsupported("%s is compressed, which torch.save never does: in Python, load it and save it again", label)
	}
	start, err := file.DataOffset()
	if err != nil || file.CompressedSize64 != file.UncompressedSize64 {
		return nil, damaged("%s has a bad header", label)
	}
	if start < 0 || start > a.size || file.UncompressedSize64 > uint64(a.size-start) {
		return nil, damaged("%s is oversized: it claims %d bytes, and the file has %d", label, file.UncompressedSize64, a.size)
	}
	return &block{name: label, start: start, size: int64(file.UncompressedSize64), crc: file.CRC32}, nil
}

func (a *archive) read(name string) ([]byte, error) {
	b, err := a.block(name)
	if err != nil {
		return nil, err
	}
	if b.size > maxHeader {
		return nil, overLimit("%s is oversized: %d bytes, and the limit is %d", b.name, b.size, maxHeader)
	}
	data := make([]byte, b.size)
	if err := readAt(a.r, data, b.start); err != nil {
		return nil, err
	}
	if b.crc != 0 && b.crc != crc32.ChecksumIEEE(data) {
		return nil, damaged("%s does not match its checksum", b.name)
	}
	return data, nil
}

// archiveWriter checks everything that can be known beforehand, and returns the function that
// writes the file.
func archiveWriter(ctx context.Context, value any) (func(io.Writer) error, error) {
	data, list, err := pickleValue(value)
	if err != nil {
		return nil, err
	}
	if len(data) > maxHeader {
		return nil, overLimit("the pickle would be oversized: %d bytes, and the limit is %d; use tensors for bulk data", len(data), maxHeader)
	}
	if _, err := pickle.Decode(data, maxValues); err != nil { // it could not be loaded
		return nil, pickleError(err)
	}
	return func(w io.Writer) error {
		z := alignedZip{Writer: zip.NewWriter(w)}
		for _, record := range [][2]string{{"data.pkl", string(data)}, {"byteorder", "little"}, {"version", "3\n"}} {
			body, err := z.create(record[0], int64(len(record[1])))
			if err != nil {
				return err
			}
			if _, err := io.WriteString(body, record[1]); err != nil {
				return err
			}
		}
		for key, s := range list {
			body, err := z.create("data/"+strconv.Itoa(key), s.size)
			if err != nil {
				return err
			}
			if err := s.writeTo(ctx, body); err != nil {
				return err
			}
		}
		return z.Close()
	}, nil
}

// alignedZip starts each record at a multiple of 64 bytes, as torch.load(mmap=True) needs.
type alignedZip struct {
	*zip.Writer
	offset int64
}

func (z *alignedZip) create(name string, size int64) (io.Writer, error) {
	const alignment, localHeader, extraHeader, descriptor, descriptor64 = 64, 30, 4, 16, 24
	name = "archive/" + name
	z.offset += int64(localHeader + len(name) + extraHeader)
	padding := -z.offset & (alignment - 1)
	z.offset += padding + size
	if size < math.MaxUint32 {
		z.offset += descriptor
	} else {
		z.offset += descriptor64
	}
	extra := binary.LittleEndian.AppendUint16([]byte("FB"), uint16(padding)) // PyTorch's own tag
	return z.CreateHeader(&zip.FileHeader{Name: name, Method: zip.Store, Extra: append(extra, make([]byte, padding)...)})
}
