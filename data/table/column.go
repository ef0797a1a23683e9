package table

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/encoding/thrift"
	"github.com/parquet-go/parquet-go/format"
)

// columnReader reads one column of one row group.
type columnReader struct {
	pages  parquet.Pages
	page   parquet.Page
	values parquet.ValueReader

	buffer, unread []parquet.Value
	scratch        []byte

	// For [columnReader.lastPageIsEmpty]:
	content           io.ReaderAt
	offset            int64 // of the first page header that it has not seen
	read, headersSeen int   // data pages
}

func newColumnReader(chunk *parquet.FileColumnChunk, metadata *format.ColumnMetaData, content io.ReaderAt) columnReader {
	return columnReader{
		pages: chunk.PagesFrom(content), buffer: make([]parquet.Value, 256),
		content: content, offset: cmp.Or(metadata.DictionaryPageOffset, metadata.DataPageOffset),
	}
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
			page, err := c.readPage()
			if err == io.EOF { //nolint:errorlint // only the bare one is the end
				return errEnd
			} else if err != nil {
				return err
			} else if page == nil {
				continue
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

// readPage returns nil for a page without values. Arrow writes those when its pages are very small,
// and parquet-go panics on them once it has read past them.
func (c *columnReader) readPage() (parquet.Page, error) {
	defer func() {
		if p := recover(); p != nil && !c.lastPageIsEmpty() {
			panic(p)
		}
	}()
	c.read++
	return c.pages.ReadPage()
}

func (c *columnReader) lastPageIsEmpty() bool {
	buffer := make([]byte, 16<<10)
	for {
		var header format.PageHeader
		n, _ := c.content.ReadAt(buffer, c.offset) // a failure shows as a header that is cut short
		reader := new(thrift.CompactProtocol).NewReaderFromBytes(buffer[:n])
		if thrift.NewDecoder(reader).Decode(&header) != nil || header.CompressedPageSize < 0 {
			return false
		}
		c.offset += int64(reader.BytesRead()) + int64(header.CompressedPageSize)
		if header.Type != format.DictionaryPage {
			c.headersSeen++
		}
		if c.headersSeen == c.read {
			return header.DataPageHeaderV2.Valid && header.DataPageHeaderV2.V.NumValues == 0
		}
	}
}
