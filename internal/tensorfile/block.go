package tensorfile

import (
	"bytes"
	"cmp"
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

// MaxBytes keeps every product and sum of sizes far from overflow.
const MaxBytes = math.MaxInt64 >> 8

// Chunk is the most bytes read or written between two looks at the context.
const Chunk = 8 << 20

var setView = native.NewOp("aten::set_.source_Tensor_storage_offset")

// Block is a run of elements in a file.
type Block struct {
	Name        string // for messages
	DType       torch.DType
	Start, Size int64  // in bytes
	CRC         uint32 // zero if the file has none
	Inline      []byte // the elements, if they are in the pickle itself
	Views       []*View
}

// View is a tensor that a file describes. Parsers make views, and need no runtime for that.
type View struct {
	Block   *Block
	Shape   []int
	Strides []int // nil if the view is the whole block, in row-major order
	Offset  int   // in elements
	Conj    bool
	Neg     bool
	Tensor  *torch.Tensor // once loaded
}

// SameView is equal for views that show the same elements in the same way.
type SameView struct {
	Block  *Block
	layout string
}

// Identity is what tied tensors have in common.
func (v *View) Identity() SameView {
	return SameView{v.Block, fmt.Sprint(v.Shape, v.Strides, v.Offset, v.Conj, v.Neg)}
}

// ByteSize returns the size of a dense tensor. Sizes of zero count as one for the limit, since
// libtorch multiplies the others to get strides.
func ByteSize(dtype torch.DType, shape []int) (int64, error) {
	if len(shape) > MaxDims {
		return 0, OverLimit("it has %d dimensions, and the limit is %d", len(shape), MaxDims)
	}
	size := int64(dtype.Size())
	for _, n := range shape {
		if n < 0 {
			return 0, Damaged("shape %v has a negative size", shape)
		}
		if size > MaxBytes/int64(max(n, 1)) {
			return 0, OverLimit("shape %v is oversized: no memory could hold it", shape)
		}
		size *= int64(max(n, 1))
	}
	if slices.Contains(shape, 0) {
		return 0, nil
	}
	return size, nil
}

// Span returns the bytes of its block that v reaches, or false if it reaches past the end.
func (v *View) Span() (from, to int64, ok bool) {
	if v.Strides == nil {
		return 0, v.Block.Size, true
	}
	if slices.Contains(v.Shape, 0) {
		return 0, 0, true
	}
	width := int64(v.Block.DType.Size())
	count, last := v.Block.Size/width, int64(v.Offset)
	for i, n := range v.Shape {
		if last >= count || n > 1 && int64(v.Strides[i]) > count/int64(n-1) {
			return 0, 0, false
		}
		last += int64(n-1) * int64(v.Strides[i])
	}
	return int64(v.Offset) * width, (last + 1) * width, last < count
}

// Load makes the tensor of each view, in the current scope. torch.save stores the whole of the
// memory behind a slice, and only the part that some view reaches is kept.
func (b *Block) Load(ctx context.Context, r io.ReaderAt) (err error) {
	from, to := b.Size, int64(0)
	for _, v := range b.Views {
		if start, end, _ := v.Span(); end > start {
			from, to = min(from, start), max(to, end)
		}
	}
	from = min(from, to)
	width := int64(b.DType.Size())
	whole := len(b.Views) == 1 && b.Views[0].Strides == nil
	shape := []int{int((to - from) / width)}
	if whole {
		shape = b.Views[0].Shape
	}
	memory := torch.Empty(shape, b.DType)
	native.WithBytes((*native.Tensor)(memory), func(data []byte) { err = b.Read(ctx, r, from, data) })
	if err != nil {
		return err
	}
	made := map[SameView]*torch.Tensor{}
	for _, v := range b.Views {
		if v.Tensor = made[v.Identity()]; v.Tensor != nil {
			continue
		}
		switch {
		case whole:
			v.Tensor = memory
		case slices.Contains(v.Shape, 0):
			v.Tensor = torch.Empty(v.Shape, b.DType)
		default:
			v.Tensor = torch.Empty([]int{0}, b.DType)
			setView.Call(v.Tensor, memory, v.Offset-int(from/width), v.Shape, v.Strides)
		}
		if v.Conj {
			v.Tensor = torch.Call("_conj", v.Tensor)[0].(*torch.Tensor)
		}
		if v.Neg {
			v.Tensor = torch.Call("_neg_view", v.Tensor)[0].(*torch.Tensor)
		}
		made[v.Identity()] = v.Tensor
	}
	return nil
}

// Read fills data from an offset in the block, and checks the whole block's checksum.
func (b *Block) Read(ctx context.Context, r io.ReaderAt, offset int64, data []byte) error {
	if b.Inline != nil {
		r = bytes.NewReader(b.Inline)
	}
	var crc uint32
	at := b.Start
	next := func(part []byte) error {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		if err := ReadAt(r, part, at); err != nil {
			return err
		}
		at += int64(len(part))
		if b.CRC != 0 {
			crc = crc32.Update(crc, crc32.IEEETable, part)
		}
		// Kernels count on a bool being 0 or 1, and write out of bounds if it is not.
		if b.DType == torch.Bool && slices.Max(part) > 1 {
			return Damaged("%s has a bool that is neither 0 nor 1", b.Name)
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
	if err := skipTo(b.Start + offset); err != nil {
		return err
	}
	for part := range slices.Chunk(data, Chunk) {
		if err := next(part); err != nil {
			return err
		}
	}
	if err := skipTo(b.Start + b.Size); err != nil {
		return err
	}
	if crc != b.CRC {
		return Damaged("%s does not match its checksum", b.Name)
	}
	return nil
}

// ReadAt fills p, and takes the end of the file for damage.
func ReadAt(r io.ReaderAt, p []byte, offset int64) error {
	n, err := r.ReadAt(p, offset)
	switch {
	case n == len(p):
		return nil
	case err == nil:
		return fmt.Errorf("reading at byte %d: %w", offset, io.ErrNoProgress)
	case errors.Is(err, io.EOF):
		return Truncated("it ends at byte %d", offset+int64(n))
	}
	return err
}

// SortBlocks puts blocks in the order of their file.
func SortBlocks(blocks []*Block) {
	slices.SortStableFunc(blocks, func(a, b *Block) int {
		return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.Size, b.Size))
	})
}
