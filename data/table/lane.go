package table

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/gallop-ml/gallop/internal/storage"
)

// block is a part of a file that can be read without the rest: the lines that begin in a range of
// bytes, or the rows of some Parquet row groups. A gzip file is always one block.
type block struct {
	file     *file
	from, to int64
	// If several ranks read the block, this one keeps the rows whose index, modulo every, is keep.
	every, keep int32
}

func (f *file) whole() block { return block{file: f, to: math.MaxInt64} }

func wholeFiles(files []*file) (blocks []block) {
	for _, f := range files {
		blocks = append(blocks, f.whole())
	}
	return blocks
}

// cutFiles returns the files' blocks, with size bytes in each of plain JSON Lines.
func cutFiles(files []*file, size int64) (blocks []block) {
	for _, f := range files {
		switch f.format {
		case parquetFormat:
			blocks = append(blocks, f.groups...)
		case gzipFormat:
			blocks = append(blocks, f.whole())
		case linesFormat:
			for from := int64(0); from < f.size; from += size {
				blocks = append(blocks, block{file: f, from: from, to: min(from+size, f.size)})
			}
		}
	}
	return blocks
}

// record is a row that is yet to be decoded.
type record struct {
	file   *file
	data   []byte // a line, or a Parquet row's values
	offset int64  // of the line's first byte, or the Parquet row's index
	number int64  // of the line or row, from 1; 0 if reading began after the first line
}

func (r record) place() string {
	switch {
	case r.file.format == parquetFormat:
		return fmt.Sprintf("%s, row %d", r.file.location, r.number)
	case r.number == 0:
		return fmt.Sprintf("%s, the line at byte %d", r.file.location, r.offset)
	}
	return fmt.Sprintf("%s, line %d", r.file.location, r.number)
}

// errEnd ends a block or a lane. It is not io.EOF, which a damaged file can give too.
var errEnd = errors.New("there are no more rows")

// scanner finds the records of one block.
type scanner interface {
	// next returns a record, and the offset from which a new scanner would go on after it.
	next() (r record, after int64, err error)
	close()
}

// cursor is a place in a lane.
type cursor struct {
	Block  int   `json:"block,omitempty"`
	Offset int64 `json:"offset,omitempty"` // from the block's beginning
	Rows   int64 `json:"rows,omitempty"`   // that the block has given
}

// lane reads blocks one after another.
type lane struct {
	folder folder
	blocks []block
	at     cursor

	content storage.File
	scanner scanner
}

func (l *lane) ended() bool { return l.at.Block >= len(l.blocks) }

func (l *lane) next(ctx context.Context) (record, error) {
	for !l.ended() {
		if err := context.Cause(ctx); err != nil {
			return record{}, err
		}
		b := l.blocks[l.at.Block]
		if l.scanner == nil {
			if err := l.open(ctx, b); err != nil {
				return record{}, b.file.blame(err)
			}
		}
		r, after, err := l.scanner.next()
		if errors.Is(err, errEnd) {
			l.close()
			l.at = cursor{Block: l.at.Block + 1}
			continue
		} else if err != nil {
			return record{}, l.explain(ctx, r, err)
		}
		mine := b.every == 0 || l.at.Rows%int64(b.every) == int64(b.keep)
		l.at.Offset = after - b.from
		l.at.Rows++
		if mine {
			return r, nil
		}
	}
	return record{}, errEnd
}

func (l *lane) open(ctx context.Context, b block) (err error) {
	if l.content, err = b.file.open(ctx, l.folder); err != nil {
		return err
	}
	if b.file.format == parquetFormat {
		l.scanner, err = scanParquet(b.file, l.content, b.from+l.at.Offset, b.to)
	} else {
		l.scanner, err = scanLines(b.file, l.content, b.from+l.at.Offset, b.to)
	}
	return err
}

// explain adds the place at which a scanner failed.
func (l *lane) explain(ctx context.Context, r record, err error) error {
	if r.number == 0 && errors.Is(err, errLongLine) {
		r.number = lineAt(ctx, l.folder, r.file, r.offset)
	}
	return fmt.Errorf("%s: %w", r.place(), err)
}

func (l *lane) close() {
	if l.scanner != nil {
		l.scanner.close()
	}
	if l.content != nil {
		l.content.Close()
	}
	l.scanner, l.content = nil, nil
}
