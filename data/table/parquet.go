package table

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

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

	groups   []parquet.RowGroup // those after the open one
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
	return &parquetScanner{file: f, content: content, at: from, end: min(to, f.rows), groups: footer.RowGroups()}, nil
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
		group, s.groups = s.groups[0], s.groups[1:]
		s.groupEnd += group.NumRows()
	}
	for _, leaf := range s.file.schema.leaves {
		chunk := group.ColumnChunks()[leaf.column].(*parquet.FileColumnChunk)
		s.columns = append(s.columns, columnReader{pages: chunk.PagesFrom(s.content), buffer: make([]parquet.Value, 256)})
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

type columnReader struct {
	pages  parquet.Pages
	page   parquet.Page
	values parquet.ValueReader

	buffer, unread []parquet.Value
	scratch        []byte
}

// appendRow appends the cells of one row, which may lie in several pages. Each cell has a repetition
// level, a definition level, a length and the value.
func (c *columnReader) appendRow(row []byte, last bool) ([]byte, error) {
	for count := 0; ; count++ {
		err := c.fill()
		switch {
		case errors.Is(err, errEnd) && last && count > 0:
			return row, nil
		case errors.Is(err, errEnd):
			return nil, errors.New("it has fewer rows than its row group")
		case err != nil:
			return nil, err
		}
		value := c.unread[0]
		if count > 0 && value.RepetitionLevel() == 0 {
			if last {
				return nil, errors.New("it has more rows than its row group")
			}
			return row, nil
		}
		c.unread = c.unread[1:]
		c.scratch = value.AppendBytes(c.scratch[:0])
		if len(row)+len(c.scratch) > maxParquetRow {
			return nil, fmt.Errorf("the row is larger than the limit of %d MiB", maxParquetRow>>20)
		}
		row = append(row, byte(value.RepetitionLevel()), byte(value.DefinitionLevel()))
		row = binary.AppendUvarint(row, uint64(len(c.scratch)))
		row = append(row, c.scratch...)
	}
}

const maxParquetRow = 1 << 30

// fill makes sure that there is an unread value.
func (c *columnReader) fill() error {
	for len(c.unread) == 0 {
		if c.page == nil {
			page, err := c.pages.ReadPage()
			if err == io.EOF { //nolint:errorlint // only the bare one is the end
				return errEnd
			} else if err != nil {
				return err
			}
			c.page, c.values = page, page.Values()
		}
		n, err := c.values.ReadValues(c.buffer)
		c.unread = c.buffer[:n]
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if n == 0 {
			parquet.Release(c.page)
			c.page = nil
		}
	}
	return nil
}
