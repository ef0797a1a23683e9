package table

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/klauspost/compress/gzip"
)

const (
	maxLine = 64 << 20
	// A read asks for up to maxRead bytes, and for overhang past a block's end to finish its last line.
	maxRead  = 1 << 20
	overhang = 4 << 10
	// maxCounted is how far into a file lines are counted for the sake of a message.
	maxCounted = 1 << 30
)

var errLongLine = fmt.Errorf("the line is longer than the limit of %d MiB: JSON Lines has one row on each line, and ends lines with LF or CRLF", maxLine>>20)

// lineScanner finds the lines that begin in a range of bytes. Those of a gzip file are the unpacked ones.
type lineScanner struct {
	file    *file
	text    *bufio.Reader
	at, end int64
	number  int64 // of the next line, or 0 if it is not known
}

func scanLines(f *file, content io.ReaderAt, from, to int64) (scanner, error) {
	s := &lineScanner{file: f, end: to, number: 1}
	if f.format == gzipFormat {
		unpacked, err := gzip.NewReader(buffered(content, 0, f.size, f.size))
		if err != nil {
			return nil, explainGzip(err)
		}
		s.text = bufio.NewReaderSize(gunzipped{unpacked}, 64<<10)
		head, err := s.text.Peek(64)
		if err == nil || err == io.EOF { //nolint:errorlint // only the bare one is the end
			err = checkText(head)
		}
		if err != nil {
			return nil, err
		}
	} else {
		if from > 0 {
			s.at, s.number = from-1, 0 // a line begins at from only if that byte ends one
		}
		s.text = buffered(content, s.at, min(to, f.size), f.size)
	}
	return s, s.skipTo(from)
}

// skipTo moves to the first line that begins at or after an offset.
func (s *lineScanner) skipTo(offset int64) error {
	for inLine := false; (s.at < offset || inLine) && s.at < s.end; {
		piece, err := s.text.ReadSlice('\n')
		s.at += int64(len(piece))
		inLine = errors.Is(err, bufio.ErrBufferFull)
		switch {
		case err == io.EOF:
			return nil
		case err != nil && !inLine:
			return err
		case !inLine && s.number > 0:
			s.number++
		}
	}
	return nil
}

func (s *lineScanner) next() (record, int64, error) {
	for s.at < s.end {
		r := record{file: s.file, offset: s.at, number: s.number}
		line, err := s.readLine()
		if err != nil {
			return r, 0, err
		}
		s.at += int64(len(line))
		if s.number > 0 {
			s.number++
		}
		if r.data = trimLine(line); len(r.data) > 0 {
			return r, s.at, nil
		}
	}
	return record{}, 0, errEnd
}

func (s *lineScanner) readLine() (line []byte, err error) {
	for {
		piece, err := s.text.ReadSlice('\n')
		line = append(line, piece...)
		atEnd := err == io.EOF
		switch {
		case len(bytes.TrimRight(line, "\r\n")) > maxLine || len(line) > maxLine+len("\r\n"):
			return nil, errLongLine
		case atEnd && len(line) == 0:
			return nil, errEnd
		case atEnd || err == nil:
			return line, nil
		case !errors.Is(err, bufio.ErrBufferFull):
			return nil, err
		}
	}
}

func (*lineScanner) close() {}

// trimLine allows a byte order mark on any line, as where files have been joined.
func trimLine(line []byte) []byte {
	return bytes.Trim(bytes.TrimPrefix(line, []byte(byteOrderMark)), " \t\r\n")
}

// lineAt returns the number of the line that begins at an offset, or 0 if it is too far or cannot be read.
func lineAt(ctx context.Context, folder folder, f *file, offset int64) int64 {
	if offset > maxCounted {
		return 0
	}
	content, err := f.open(ctx, folder)
	if err != nil {
		return 0
	}
	defer content.Close()
	s := lineScanner{text: buffered(content, 0, offset, f.size), end: offset, number: 1}
	if s.skipTo(offset) != nil {
		return 0
	}
	return s.number
}

// buffered reads from an offset to the end of a file: in large reads up to wanted, and sparingly after.
func buffered(content io.ReaderAt, from, wanted, size int64) *bufio.Reader {
	r := &rangeReader{content: content, at: from, wanted: wanted, size: size}
	return bufio.NewReaderSize(r, int(min(max(0, wanted-from)+overhang, maxRead)))
}

type rangeReader struct {
	content          io.ReaderAt
	at, wanted, size int64
}

func (r *rangeReader) Read(p []byte) (int, error) {
	if r.at >= r.size {
		return 0, io.EOF
	}
	distance := max(r.wanted-r.at, r.at-r.wanted) // reads grow with a line that overhangs far
	p = p[:min(int64(len(p)), distance+overhang, r.size-r.at)]
	n, err := r.content.ReadAt(p, r.at)
	r.at += int64(n)
	switch {
	case n == len(p):
		return n, nil
	case err == io.EOF:
		return n, errChanged
	}
	return n, err
}

type gunzipped struct{ *gzip.Reader }

func (g gunzipped) Read(p []byte) (int, error) {
	n, err := g.Reader.Read(p)
	if err == nil || err == io.EOF { //nolint:errorlint // only the bare one is the end
		return n, err
	}
	return n, explainGzip(err)
}

func explainGzip(err error) error {
	switch {
	case isFromStorage(err):
		return err
	case errors.Is(err, io.ErrUnexpectedEOF):
		return errors.New("the gzip file is truncated: get it again")
	}
	return fmt.Errorf("the gzip file is damaged: %w", err)
}

// isFromStorage reports whether a decoder failed because it could not read, and not for what it read.
func isFromStorage(err error) bool {
	_, named := errors.AsType[*fs.PathError](err)
	return named || errors.Is(err, errChanged)
}
