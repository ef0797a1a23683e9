package weights

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// maxBytes keeps every product and sum of sizes far from overflow.
const maxBytes = math.MaxInt64 >> 8

var setView = native.NewOp("aten::set_.source_Tensor_storage_offset")

// block is a run of elements in a file.
type block struct {
	name        string // for messages
	dtype       torch.DType
	start, size int64  // in bytes
	crc         uint32 // zero if the file has none
	inline      []byte // the elements, if they are in the pickle itself
	views       []*view
}

// view is a tensor that a file describes. Parsers make views, and need no runtime for that.
type view struct {
	block   *block
	shape   []int
	strides []int // nil if the view is the whole block, in row-major order
	offset  int   // in elements
	conj    bool
	neg     bool
	tensor  *torch.Tensor // once loaded
}

// sameView is equal for views that show the same elements in the same way.
type sameView struct {
	block  *block
	layout string
}

func (v *view) identity() sameView {
	return sameView{v.block, fmt.Sprint(v.shape, v.strides, v.offset, v.conj, v.neg)}
}

// byteSize returns the size of a dense tensor. Sizes of zero count as one for the limit, since
// libtorch multiplies the others to get strides.
func byteSize(dtype torch.DType, shape []int) (int64, error) {
	if len(shape) > maxDims {
		return 0, overLimit("it has %d dimensions, and the limit is %d", len(shape), maxDims)
	}
	size := int64(dtype.Size())
	for _, n := range shape {
		if n < 0 {
			return 0, damaged("shape %v has a negative size", shape)
		}
		if size > maxBytes/int64(max(n, 1)) {
			return 0, overLimit("shape %v is oversized: no memory could hold it", shape)
		}
		size *= int64(max(n, 1))
	}
	if slices.Contains(shape, 0) {
		return 0, nil
	}
	return size, nil
}

// span returns the bytes of its block that v reaches, or false if it reaches past the end.
func (v *view) span() (from, to int64, ok bool) {
	if v.strides == nil {
		return 0, v.block.size, true
	}
	if slices.Contains(v.shape, 0) {
		return 0, 0, true
	}
	width := int64(v.block.dtype.Size())
	count, last := v.block.size/width, int64(v.offset)
	for i, n := range v.shape {
		if last >= count || n > 1 && int64(v.strides[i]) > count/int64(n-1) {
			return 0, 0, false
		}
		last += int64(n-1) * int64(v.strides[i])
	}
	return int64(v.offset) * width, (last + 1) * width, last < count
}

// load makes the tensor of each view, in the current scope. torch.save stores the whole of the
// memory behind a slice, and only the part that some view reaches is kept.
func (b *block) load(ctx context.Context, r io.ReaderAt) (err error) {
	from, to := b.size, int64(0)
	for _, v := range b.views {
		if start, end, _ := v.span(); end > start {
			from, to = min(from, start), max(to, end)
		}
	}
	from = min(from, to)
	width := int64(b.dtype.Size())
	whole := len(b.views) == 1 && b.views[0].strides == nil
	shape := []int{int((to - from) / width)}
	if whole {
		shape = b.views[0].shape
	}
	memory := torch.Empty(shape, b.dtype)
	native.WithBytes((*native.Tensor)(memory), func(data []byte) { err = b.read(ctx, r, from, data) })
	if err != nil {
		return err
	}
	made := map[sameView]*torch.Tensor{}
	for _, v := range b.views {
		if v.tensor = made[v.identity()]; v.tensor != nil {
			continue
		}
		switch {
		case whole:
			v.tensor = memory
		case slices.Contains(v.shape, 0):
			v.tensor = torch.Empty(v.shape, b.dtype)
		default:
			v.tensor = torch.Empty([]int{0}, b.dtype)
			setView.Call(v.tensor, memory, v.offset-int(from/width), v.shape, v.strides)
		}
		if v.conj {
			v.tensor = torch.Call("_conj", v.tensor)[0].(*torch.Tensor)
		}
		if v.neg {
			v.tensor = torch.Call("_neg_view", v.tensor)[0].(*torch.Tensor)
		}
		made[v.identity()] = v.tensor
	}
	return nil
}

// read fills data from an offset in the block, and checks the whole block's checksum.
func (b *block) read(ctx context.Context, r io.ReaderAt, offset int64, data []byte) error {
	if b.inline != nil {
		r = bytes.NewReader(b.inline)
	}
	var crc uint32
	at := b.start
	next := func(part []byte) error {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if err := readAt(r, part, at); err != nil {
			return err
		}
		at += int64(len(part))
		if b.crc != 0 {
			crc = crc32.Update(crc, crc32.IEEETable, part)
		}
		// Kernels count on a bool being 0 or 1, and write out of bounds if it is not.
		if b.dtype == torch.Bool && slices.Max(part) > 1 {
			return damaged("%s has a bool that is neither 0 nor 1", b.name)
		}
		return nil
	}
	skipTo := func(end int64) error {
		scratch := make([]byte, min(end-at, 1<<20))
		for at < end {
			if err := next(scratch[:min(end-at, int64(len(scratch)))]); err != nil {
				return err
			}
		}
		return nil
	}
	if err := skipTo(b.start + offset); err != nil {
		return err
	}
	for part := range slices.Chunk(data, chunk) {
		if err := next(part); err != nil {
			return err
		}
	}
	if err := skipTo(b.start + b.size); err != nil {
		return err
	}
	if crc != b.crc {
		return damaged("%s does not match its checksum", b.name)
	}
	return nil
}

func readAt(r io.ReaderAt, p []byte, offset int64) error {
	n, err := r.ReadAt(p, offset)
	switch {
	case n == len(p):
		return nil
	case err == nil:
		return fmt.Errorf("reading at byte %d: %w", offset, io.ErrNoProgress)
	case errors.Is(err, io.EOF):
		return truncated("it ends at byte %d", offset+int64(n))
	}
	return err
}
