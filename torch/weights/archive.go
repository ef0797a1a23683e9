package weights

import (
	"archive/zip"
	"context"
	"encoding/binary"
	"io"
	"math"
	"strconv"

	"github.com/gallop-ml/gallop/internal/pickle"
	"github.com/gallop-ml/gallop/internal/tensorfile"
)

// parseArchive reads the zip file that torch.save writes: a pickle, and a record for each tensor's memory.
func parseArchive(r io.ReaderAt, size int64) (c *contents, err error) {
	err = tensorfile.ReadZip(r, size, func(a *tensorfile.Zip) (err error) {
		c, err = parseRecords(a)
		return err
	})
	return c, err
}

func parseRecords(a *tensorfile.Zip) (*contents, error) {
	switch {
	case a.Has("constants.pkl"):
		return nil, tensorfile.Unsupported("it is a TorchScript archive: in Python, open it with torch.jit.load and save its state_dict()")
	case a.Has("archive_format"):
		return nil, tensorfile.Unsupported("it is a program from torch.export: open it with package export, or " + resaveAdvice)
	case !a.Has("data.pkl"):
		return nil, tensorfile.Unsupported("it is a zip archive with no data.pkl, so torch.save did not write it")
	}
	data, err := a.Read("data.pkl")
	if err != nil {
		return nil, err
	}
	c, err := unpickle(data, a.Block)
	if err != nil {
		return nil, err
	}
	tensorfile.SortBlocks(c.blocks)
	return c, tensorfile.CheckApart(c.blocks)
}

// archiveWriter checks everything that can be known beforehand, and returns the function that
// writes the file.
func archiveWriter(ctx context.Context, value any) (func(io.Writer) error, error) {
	data, list, err := pickleValue(value)
	if err != nil {
		return nil, err
	}
	if len(data) > tensorfile.MaxHeader {
		return nil, tensorfile.OverLimit("the pickle would be oversized: %d bytes, and the limit is %d; use tensors for bulk data", len(data), tensorfile.MaxHeader)
	}
	if _, err := pickle.Decode(data, tensorfile.MaxValues); err != nil { // it could not be loaded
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
