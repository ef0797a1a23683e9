package placement

import (
	"slices"

	"github.com/gallop-ml/gallop/torch"
)

// Box is a rectangular part of a tensor.
type Box struct{ Offset, Shape []int }

// Piece is a box of a whole tensor, and a view of this rank's elements in it.
type Piece struct {
	Box
	View *torch.Tensor
}

// Count returns the number of elements in a tensor of this shape.
func Count(shape []int) int {
	count := 1
	for _, size := range shape {
		count *= size
	}
	return count
}

// Intersect returns what two boxes have in common, or false if that is nothing.
func (b Box) Intersect(other Box) (Box, bool) {
	common := Box{make([]int, len(b.Shape)), make([]int, len(b.Shape))}
	for d := range b.Shape {
		common.Offset[d] = max(b.Offset[d], other.Offset[d])
		common.Shape[d] = min(b.Offset[d]+b.Shape[d], other.Offset[d]+other.Shape[d]) - common.Offset[d]
		if common.Shape[d] <= 0 {
			return Box{}, false
		}
	}
	return common, true
}

// From returns the box as a tensor that begins at origin has it. A nil origin is the whole's own.
func (b Box) From(origin []int) Box {
	offset := slices.Clone(b.Offset)
	for d := range origin {
		offset[d] -= origin[d]
	}
	return Box{offset, b.Shape}
}

// Of returns a view of the box in t.
func (b Box) Of(t *torch.Tensor) *torch.Tensor {
	for d := range b.Shape {
		t = t.Narrow(d, b.Offset[d], b.Shape[d])
	}
	return t
}

// WholeBox is all of a tensor of this shape.
func WholeBox(shape []int) Box { return Box{make([]int, len(shape)), shape} }

// Pieces cuts a share into boxes of the whole. Their views are outside autograd, and in the caller's scope.
func (s Share) Pieces() []Piece {
	switch {
	case s.Local == nil:
		return nil
	case s.Placement == nil:
		return []Piece{{WholeBox(s.Whole), s.Local.Detach()}}
	}
	p, local := s.Placement, s.Local.Detach()
	shape := slices.Clone(p.Whole)
	if p.Spans != nil {
		shape[p.Dim] = 0
		for _, span := range p.Spans {
			shape[p.Dim] += span.Length
		}
	}
	pieces := []Piece{{WholeBox(shape), local}}
	if p.Run != nil {
		pieces = nil
		at := 0
		for _, box := range boxesOfRun(shape, p.Run.Start, p.Run.Start+p.Run.Length) {
			pieces = append(pieces, Piece{box, local.Narrow(0, at, Count(box.Shape)).View(box.Shape...)})
			at += Count(box.Shape)
		}
	}
	if p.Spans == nil {
		return pieces
	}
	return p.spread(pieces, shape)
}

// spread takes pieces of a tensor whose spans are end to end, and puts them where the whole has them.
func (p *Placement) spread(pieces []Piece, shape []int) (spread []Piece) {
	at := 0
	for _, span := range p.Spans {
		band := WholeBox(slices.Clone(shape))
		band.Offset[p.Dim] = at
		band.Shape[p.Dim] = span.Length
		for _, piece := range pieces {
			if common, ok := piece.Intersect(band); ok {
				view := common.From(piece.Offset).Of(piece.View)
				common.Offset[p.Dim] += span.Start - at
				spread = append(spread, Piece{common, view})
			}
		}
		at += span.Length
	}
	return spread
}

// boxesOfRun cuts the elements from begin to end, in row-major order, into boxes: the rest of a row,
// whole rows, and the start of one. A row is cut in the same way.
func boxesOfRun(shape []int, begin, end int) (boxes []Box) {
	if len(shape) == 0 {
		return []Box{WholeBox(shape)}
	}
	width := Count(shape[1:])
	for begin < end {
		row, within := begin/width, begin%width
		if rows := (end - begin) / width; within == 0 && rows > 0 {
			box := WholeBox(slices.Concat([]int{rows}, shape[1:]))
			box.Offset[0] = row
			boxes = append(boxes, box)
			begin += rows * width
			continue
		}
		count := min(width-within, end-begin)
		for _, inner := range boxesOfRun(shape[1:], within, within+count) {
			boxes = append(boxes, Box{slices.Concat([]int{row}, inner.Offset), slices.Concat([]int{1}, inner.Shape)})
		}
		begin += count
	}
	return boxes
}

// StandIn returns a tensor of any shape that takes no memory, for what checks only shapes and dtypes.
func StandIn(dtype torch.DType, shape []int) *torch.Tensor {
	return torch.Zeros(nil, dtype).Expand(shape...)
}

// Rehearsal returns what to give nn.LoadStateDict in place of a saved tensor, so that it reports what is
// wrong and changes nothing: the model's own tensor if the saved one would fit. That may be nil.
func Rehearsal(own *torch.Tensor, dtype torch.DType, shape []int) *torch.Tensor {
	if own == nil || !slices.Equal(ShareOf(own).Whole, shape) {
		return StandIn(dtype, shape)
	}
	to := own.DType()
	if !to.IsComplex() && (dtype.IsComplex() || dtype.IsFloatingPoint() && !to.IsFloatingPoint()) {
		return StandIn(dtype, shape)
	}
	return own
}
