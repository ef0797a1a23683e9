package table

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/parquet-go/parquet-go"
)

// keptFooters bounds the bytes of all the footers that a table keeps. Decoded, they take several times more.
var keptFooters = 16 << 20

func (f *file) inspectParquet(content io.ReaderAt, sampled []byte, count int, shape *shape) (err error) {
	defer recoverDamage(&err)
	if len(sampled) < 12 || !bytes.HasSuffix(sampled, []byte(parquetMagic)) {
		return errors.New("the Parquet file has no footer, so it is truncated or still being written: get it again")
	}
	footer, err := openFooter(content, f.size)
	if err != nil {
		return err
	}
	if err := checkPartitions(f.name, footer, specific(shape)); err != nil {
		return err
	}
	if f.schema, err = project(footer, shape); err != nil {
		return err
	}
	var least int64 // bytes in a block
	if size := int64(binary.LittleEndian.Uint32(sampled[len(sampled)-8:])); size <= int64(keptFooters/count) {
		f.footer = footer
	} else {
		least = 8 * size // each block reads the footer again, and must be worth it
	}
	var from, size int64
	for _, group := range footer.Metadata().RowGroups {
		if group.NumRows < 0 {
			return damaged(fmt.Errorf("a row group has %d rows", group.NumRows))
		}
		f.rows += group.NumRows
		size += group.TotalByteSize
		if f.rows > from && size >= least {
			f.groups = append(f.groups, block{file: f, from: from, to: f.rows})
			from, size = f.rows, 0
		}
	}
	if f.rows > from {
		f.groups = append(f.groups, block{file: f, from: from, to: f.rows})
	}
	if f.rows != footer.NumRows() {
		return damaged(fmt.Errorf("it should have %d rows, but its row groups have %d", footer.NumRows(), f.rows))
	}
	return nil
}

// checkPartitions refuses a field whose column the writer has moved into a folder's name, as in lang=en/part-0.parquet.
// An optional one would otherwise be zero in every row.
func checkPartitions(name string, footer *parquet.File, row *shape) error {
	if row == nil {
		return nil
	}
	var columns []string
	for _, column := range footer.Root().Columns() {
		columns = append(columns, column.Name())
	}
	for dir := range strings.SplitSeq(path.Dir(name), "/") {
		key, _, isPartition := strings.Cut(dir, "=")
		for _, f := range row.fields {
			if !isPartition || !equalWithoutUnderscores(key, f.name) {
				continue
			}
			if at, _ := f.find(columns); at < 0 {
				return inField(f.name, fmt.Errorf("is only in the name of the folder %s, which is not read: remove the field, or write the set without partitions", dir))
			}
		}
	}
	return nil
}

func openFooter(content io.ReaderAt, size int64) (*parquet.File, error) {
	footer, err := parquet.OpenFile(content, size,
		parquet.SkipMagicBytes(true), parquet.SkipPageIndex(true), parquet.SkipBloomFilters(true), parquet.ReadBufferSize(256<<10))
	return footer, damaged(err)
}

func damaged(err error) error {
	if err == nil || isFromStorage(err) {
		return err
	}
	return fmt.Errorf("the Parquet file is damaged, or uses a feature that cannot be read: %w", err)
}

// recoverDamage is deferred around code that indexes by what a file says.
func recoverDamage(err *error) {
	if p := recover(); p != nil {
		*err = damaged(fmt.Errorf("%v", p))
	}
}

// parquetScanner finds the rows in a range, which ends with a row group. It reads only the columns
// that the schema needs, a page at a time.
type parquetScanner struct {
	file    *file
	content io.ReaderAt
	at, end int64

	footer   *parquet.File
	group    int // the next to be opened
	groupEnd int64
	columns  []columnReader
	row      []byte
}

func scanParquet(f *file, content io.ReaderAt, from, to int64) (_ scanner, err error) {
	defer recoverDamage(&err)
	footer := f.footer
	if footer == nil {
		if footer, err = openFooter(content, f.size); err != nil {
			return nil, err
		}
	}
	return &parquetScanner{file: f, content: content, at: from, end: min(to, f.rows), footer: footer}, nil
}

func (s *parquetScanner) next() (r record, after int64, err error) {
	defer recoverDamage(&err)
	if s.at >= s.end {
		return r, 0, errEnd
	}
	r = record{file: s.file, offset: s.at, number: s.at + 1}
	if s.at >= s.groupEnd {
		if err := s.openGroup(); err != nil {
			return r, 0, err
		}
	}
	if err := s.readRow(s.at+1 == s.groupEnd); err != nil {
		return r, 0, err
	}
	s.at++
	r.data = bytes.Clone(s.row)
	return r, s.at, nil
}

// openGroup moves to the row s.at. Most files have no index of pages, so it reads up to that row.
func (s *parquetScanner) openGroup() error {
	s.close()
	var group parquet.RowGroup
	for s.groupEnd <= s.at {
		group = s.footer.RowGroups()[s.group]
		s.group++
		s.groupEnd += group.NumRows()
	}
	for _, leaf := range s.file.schema.leaves {
		chunk := group.ColumnChunks()[leaf.column].(*parquet.FileColumnChunk)
		metadata := &s.footer.Metadata().RowGroups[s.group-1].Columns[leaf.column].MetaData
		if metadata.Type != leaf.physical {
			return damaged(fmt.Errorf("column %q is not of the type that the schema says", leaf.path))
		}
		s.columns = append(s.columns, newColumnReader(chunk, metadata, s.content))
	}
	for range s.at - (s.groupEnd - group.NumRows()) {
		if err := s.readRow(false); err != nil {
			return err
		}
	}
	return nil
}

// readRow copies one row out of the pages into s.row: for each column a length of four bytes, and its cells.
func (s *parquetScanner) readRow(last bool) (err error) {
	s.row = s.row[:0]
	for i := range s.columns {
		start := len(s.row)
		s.row, err = s.columns[i].appendRow(append(s.row, 0, 0, 0, 0), last)
		if err != nil {
			return damaged(fmt.Errorf("column %q: %w", s.file.schema.leaves[i].path, err))
		}
		binary.LittleEndian.PutUint32(s.row[start:], uint32(len(s.row)-start-4))
	}
	return nil
}

func (s *parquetScanner) close() {
	for _, column := range s.columns {
		parquet.Release(column.page)
		column.pages.Close()
	}
	s.columns = nil
}
