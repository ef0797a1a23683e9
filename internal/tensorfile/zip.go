package tensorfile

import (
	"archive/zip"
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"iter"
	"maps"
	"strings"
)

// Zip is an archive as PyTorch writes them: records that are not compressed, under one root folder.
type Zip struct {
	r       *watchedReader
	size    int64
	records map[string]*zip.File // by name below the root folder
}

// ReadZip shows an archive to parse. If reading fails, that is the error, whatever parse makes of it.
func ReadZip(r io.ReaderAt, size int64, parse func(*Zip) error) error {
	a := &Zip{r: &watchedReader{ReaderAt: r}, size: size, records: map[string]*zip.File{}}
	err := a.readDirectory()
	if err == nil {
		err = a.checkByteOrder()
	}
	if err == nil {
		err = parse(a)
	}
	if err != nil {
		return cmp.Or(a.r.failure, err)
	}
	return nil
}

// Has reports whether there is a record of this name.
func (a *Zip) Has(name string) bool { return a.records[name] != nil }

// Names yields the records' names, in no order.
func (a *Zip) Names() iter.Seq[string] { return maps.Keys(a.records) }

func (a *Zip) checkByteOrder() error {
	if a.records["byteorder"] != nil {
		if order, err := a.Read("byteorder"); err != nil {
			return err
		} else if string(order) != "little" {
			return Unsupported("its byte order is %.20q, and only little-endian files can be read", order)
		}
	}
	return nil
}

func (a *Zip) readDirectory() error {
	directory, err := zip.NewReader(a.r, a.size)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) {
		return Truncated("the directory that ends a zip archive is missing or unreadable")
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
			return Damaged("it has two records named %.200q", name)
		}
		a.records[name] = file
	}
	return nil
}

// Block finds a record's bytes.
func (a *Zip) Block(name string) (*Block, error) {
	file, label := a.records[name], fmt.Sprintf("record %.200q", name)
	if file == nil {
		return nil, Damaged("%s is missing", label)
	}
	if file.Method != zip.Store {
		return nil, Unsupported("%s is compressed, which PyTorch never does: in Python, load it and save it again", label)
	}
	start, err := file.DataOffset()
	if err != nil || file.CompressedSize64 != file.UncompressedSize64 {
		return nil, Damaged("%s has a bad header", label)
	}
	if start < 0 || start > a.size || file.UncompressedSize64 > uint64(a.size-start) {
		return nil, Damaged("%s is oversized: it claims %d bytes, and the file has %d", label, file.UncompressedSize64, a.size)
	}
	return &Block{Name: label, Start: start, Size: int64(file.UncompressedSize64), CRC: file.CRC32}, nil
}

// Read returns a record that is not a tensor.
func (a *Zip) Read(name string) ([]byte, error) {
	b, err := a.Block(name)
	if err != nil {
		return nil, err
	}
	if b.Size > MaxHeader {
		return nil, OverLimit("%s is oversized: %d bytes, and the limit is %d", b.Name, b.Size, MaxHeader)
	}
	data := make([]byte, b.Size)
	if err := ReadAt(a.r, data, b.Start); err != nil {
		return nil, err
	}
	if b.CRC != 0 && b.CRC != crc32.ChecksumIEEE(data) {
		return nil, Damaged("%s does not match its checksum", b.Name)
	}
	return data, nil
}

// CheckApart refuses blocks that overlap, with which a small file could fill any memory. They must be
// in the file's order.
func CheckApart(blocks []*Block) error {
	var end int64
	for _, b := range blocks {
		if b.Inline != nil {
			continue
		}
		if b.Start < end {
			return Damaged("%s overlaps the one before it", b.Name)
		}
		end = b.Start + b.Size
	}
	return nil
}

// watchedReader remembers a failed read, which a parser would otherwise blame on the file.
type watchedReader struct {
	io.ReaderAt
	failure error
}

func (w *watchedReader) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, io.EOF
	}
	n, err := w.ReaderAt.ReadAt(p, offset)
	if err != nil && !errors.Is(err, io.EOF) {
		w.failure = err
	}
	return n, err
}
