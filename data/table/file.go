package table

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"regexp"
	"time"

	"github.com/parquet-go/parquet-go"

	"github.com/gallop-ml/gallop/internal/storage"
)

type fileFormat int

const (
	linesFormat fileFormat = iota
	gzipFormat
	parquetFormat
)

// file is what [Open] found out about one file. It never changes afterwards.
type file struct {
	name, location string
	format         fileFormat
	size           int64
	modified       time.Time // of a local file
	samples        int       // how many pieces the checksum covers
	checksum       uint32

	// Of a Parquet file:
	rows   int64
	groups []block
	schema *schema
	footer *parquet.File // nil if it is too large to keep
}

var errChanged = errors.New("it has changed since the table was opened: leave the files alone while they are in use")

const (
	sampleSize = 4 << 10
	// Open reads this many samples in all, but at least 2 and at most 16 of each file.
	tableSamples = 256
)

// inspect reads the little of a file that tells its format and tells it from others. It is one of count.
func inspect(ctx context.Context, folder folder, name string, count int, shape *shape) (*file, error) {
	content, err := folder.Open(ctx, name)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	f := &file{
		name: name, location: storage.Redact(folder.Location(name)),
		size: content.Size(), modified: modTime(content), samples: min(max(tableSamples/count, 2), 16),
	}
	sampled, err := f.sample(content)
	if err != nil {
		return nil, f.blame(err)
	}
	f.checksum = crc32.ChecksumIEEE(sampled)
	f.format, err = formatOf(f.location, sampled)
	if err == nil && f.format == parquetFormat {
		err = f.inspectParquet(content, sampled, count, shape)
	}
	return f, f.blame(err)
}

// sample returns evenly spread pieces of the file, from its very beginning to its very end.
func (f *file) sample(content io.ReaderAt) ([]byte, error) {
	sampled := make([]byte, min(f.size, int64(f.samples)*sampleSize))
	if int64(len(sampled)) == f.size {
		_, err := io.ReadFull(io.NewSectionReader(content, 0, f.size), sampled)
		return sampled, err
	}
	for i := range int64(f.samples) {
		piece := io.NewSectionReader(content, i*(f.size-sampleSize)/int64(f.samples-1), sampleSize)
		if _, err := io.ReadFull(piece, sampled[i*sampleSize:][:sampleSize]); err != nil {
			return nil, err
		}
	}
	return sampled, nil
}

func modTime(content storage.File) time.Time {
	if local, ok := content.(interface{ Stat() (fs.FileInfo, error) }); ok {
		if info, err := local.Stat(); err == nil {
			return info.ModTime()
		}
	}
	return time.Time{}
}

// open opens the file again, unless it has become another.
func (f *file) open(ctx context.Context, folder folder) (storage.File, error) {
	content, err := folder.Open(ctx, f.name)
	if err != nil {
		return nil, err
	}
	if err := f.checkSame(content); err != nil {
		content.Close()
		return nil, err
	}
	return content, nil
}

func (f *file) checkSame(content storage.File) error {
	if content.Size() != f.size {
		return errChanged
	}
	if modTime(content).Equal(f.modified) {
		return nil
	}
	sampled, err := f.sample(content) // a touch must not end a run
	if err == nil && crc32.ChecksumIEEE(sampled) != f.checksum {
		return errChanged
	}
	return err
}

// blame says that err came from reading the file, unless it is nil or already says so.
func (f *file) blame(err error) error { return storage.PathError("read", f.location, err) }

// foreign lists how files begin that people take for tables.
var foreign = []struct{ start, problem string }{
	{"\xff\xfe", "it is UTF-16 text: save it as UTF-8"},
	{"\xfe\xff", "it is UTF-16 text: save it as UTF-8"},
	{"{\x00", "it is UTF-16 text: save it as UTF-8"},
	{"\x28\xb5\x2f\xfd", "it is compressed with zstd: unpack it, or use gzip"},
	{"BZh", "it is compressed with bzip2: unpack it, or use gzip"},
	{"\xfd7zXZ", "it is compressed with xz: unpack it, or use gzip"},
	{"PK\x03\x04", "it is a zip archive: unpack it"},
	{"ARROW1", "it is an Arrow file: write it as Parquet"},
	{"\xff\xff\xff\xff", "it is an Arrow stream: write it as Parquet"},
	{"PARE", "it is an encrypted Parquet file: decrypt it"},
	{"version https://git-lfs", "it is a Git LFS pointer, and not the data: run git lfs pull"},
	{"<", "it is HTML or XML: if it is a web page, give the address of the raw file"},
}

const (
	parquetMagic  = "PAR1"
	gzipMagic     = "\x1f\x8b"
	byteOrderMark = "\xef\xbb\xbf"
)

var (
	parquetPattern = regexp.MustCompile(`(?i)\.(parquet|pq)$`)
	gzipPattern    = regexp.MustCompile(`(?i)\.gz$`)
)

// formatOf goes by the content, since URLs and downloads often have no name to go by.
func formatOf(location string, head []byte) (fileFormat, error) {
	switch {
	case bytes.HasPrefix(head, []byte(parquetMagic)):
		return parquetFormat, nil
	case bytes.HasPrefix(head, []byte(gzipMagic)):
		return gzipFormat, nil
	case len(head) == 0 && (parquetPattern.MatchString(location) || gzipPattern.MatchString(location)):
		return 0, errors.New("it is empty, as after a failed write or download: get it again")
	}
	if err := checkText(head); err != nil {
		return 0, err
	}
	if parquetPattern.MatchString(location) {
		return 0, fmt.Errorf("it is not a Parquet file, but begins with %.20q", head)
	}
	return linesFormat, nil
}

// checkText names the cause if a file that begins with head cannot be JSON Lines.
func checkText(head []byte) error {
	for _, kind := range foreign {
		if bytes.HasPrefix(head, []byte(kind.start)) {
			return errors.New(kind.problem)
		}
	}
	switch text := trimLine(head); {
	case bytes.HasPrefix(text, []byte("[")):
		return errors.New("it begins with a JSON array, but JSON Lines has one object on each line: convert it with jq -c '.[]'")
	case bytes.HasPrefix(text, []byte(parquetMagic)):
		return errors.New("it is a gzipped Parquet file: unpack it")
	}
	return nil
}
