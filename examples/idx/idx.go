// Package idx reads the files of MNIST and Fashion-MNIST, for the examples.
package idx

import (
	"bufio"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/gallop-ml/gallop/torch"
)

// Read finds a file such as "train-images" under any of its usual names, and returns its items as
// bytes. Each must have this shape.
func Read(dir, stem string, shape ...int) (items *torch.Tensor, path string, err error) {
	if dir == "" {
		return nil, "", errors.New("--data must name a folder of IDX files, such as /usr/share/datasets/fashion-mnist from Debian's dataset-fashion-mnist")
	}
	for _, pattern := range []string{"%s-idx%d-ubyte", "%s-idx%d-ubyte.gz", "%s.idx%d-ubyte", "%s.idx%d-ubyte.gz"} {
		path = filepath.Join(dir, fmt.Sprintf(pattern, stem, len(shape)+1))
		file, err := os.Open(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, path, err
		}
		items, err = decode(bufio.NewReader(file), shape)
		_ = file.Close()
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			err = errors.New("the file is truncated: fetch it again")
		}
		if err != nil {
			return nil, path, fmt.Errorf("reading %s: %w", path, err)
		}
		return items, path, nil
	}
	return nil, "", fmt.Errorf("%s-idx%d-ubyte is missing, with or without .gz", filepath.Join(dir, stem), len(shape)+1)
}

func decode(file *bufio.Reader, shape []int) (*torch.Tensor, error) {
	var r io.Reader = file
	if magic, _ := file.Peek(2); string(magic) == "\x1f\x8b" {
		unzipped, err := gzip.NewReader(file)
		if err != nil {
			return nil, err
		}
		r = unzipped
	}
	header := make([]uint32, len(shape)+2) // the type and rank, the count, and each item's shape
	if err := binary.Read(r, binary.BigEndian, header); err != nil {
		return nil, err
	}
	if header[0] != 0x0800+uint32(len(shape)+1) {
		return nil, fmt.Errorf("it is not an IDX file of bytes in %d dimensions", len(shape)+1)
	}
	count, itemSize := int(header[1]), 1
	for i, want := range shape {
		itemSize *= want
		if int(header[2+i]) != want {
			return nil, fmt.Errorf("its items are %v, not %v", header[2:], shape)
		}
	}
	if count == 0 || count*itemSize > maxBytes {
		return nil, fmt.Errorf("its header says that it has %d items", count)
	}
	// In chunks, so that the file is never in memory twice.
	items, buffer := torch.Empty([]int{count * itemSize}, torch.Uint8), make([]byte, 1<<20)
	for done := 0; done < count*itemSize; done += len(buffer) {
		buffer = buffer[:min(len(buffer), count*itemSize-done)]
		if _, err := io.ReadFull(r, buffer); err != nil {
			return nil, err
		}
		torch.Scope(func() { items.Narrow(0, done, len(buffer)).CopyInPlace(torch.FromSlice(buffer)) })
	}
	if extra, err := io.Copy(io.Discard, r); err != nil { // gzip checks its sum at the end
		return nil, err
	} else if extra > 0 {
		return nil, fmt.Errorf("it has %d bytes after its %d items", extra, count)
	}
	return items.View(slices.Concat([]int{count}, shape)...), nil
}

// maxBytes is more than any data set in this format has.
const maxBytes = 1 << 33
