package checkpoint

import (
	"encoding/binary"
	"hash/crc32"
	"io"
)

// A file of tensors has a checksum for each block, so that a rank can check the ranges that it reads.
const blockSize = 1 << 20

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// blockSums is the CRC-32C of each block of what has been written to it, in four big-endian bytes.
type blockSums struct {
	sums []byte
	size int64
}

func (b *blockSums) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		within := int(b.size % blockSize)
		if within == 0 {
			b.sums = append(b.sums, 0, 0, 0, 0)
		}
		count, last := min(len(rest), blockSize-within), b.sums[len(b.sums)-4:]
		binary.BigEndian.PutUint32(last, crc32.Update(binary.BigEndian.Uint32(last), castagnoli, rest[:count]))
		b.size += int64(count)
		rest = rest[count:]
	}
	return len(p), nil
}

// checkedReader reads whole blocks, and checks each.
type checkedReader struct {
	file    io.ReaderAt
	size    int64
	sums    []byte
	damaged error

	block []byte // the last that was read,
	start int64  // and where it starts
}

func (r *checkedReader) ReadAt(p []byte, offset int64) (n int, err error) {
	for n < len(p) {
		at := offset + int64(n)
		if at >= r.size {
			return n, io.EOF
		}
		if err := r.load(at / blockSize); err != nil {
			return n, err
		}
		n += copy(p[n:], r.block[at-r.start:])
	}
	return n, nil
}

func (r *checkedReader) load(index int64) error {
	if len(r.block) > 0 && r.start == index*blockSize {
		return nil
	}
	if r.block == nil {
		r.block = make([]byte, min(blockSize, r.size))
	}
	r.start = index * blockSize
	block := r.block[:min(blockSize, r.size-r.start)]
	r.block = block[:0]
	if n, err := r.file.ReadAt(block, r.start); n < len(block) {
		return err
	}
	if int64(len(r.sums)) < 4*(index+1) || crc32.Checksum(block, castagnoli) != binary.BigEndian.Uint32(r.sums[4*index:]) {
		return r.damaged
	}
	r.block = block
	return nil
}
