package torch

import (
	"math"
	"reflect"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
)

// IndexMark is an index that is not a position.
type IndexMark int

const (
	// All takes a whole dimension, as Python's ":" does.
	All IndexMark = iota
	// Ellipsis stands for as many [All] as are needed, as Python's "..." does.
	Ellipsis
	// NewAxis adds a dimension of size 1, as Python's None does.
	NewAxis
)

// End is the stop of a [Slice] that runs to the end of its dimension.
const End = math.MaxInt

// Span is an index made by [Slice].
type Span struct{ start, stop, step int }

// Slice is Python's start:stop. Negative bounds count from the end, and those out of range are
// clamped.
func Slice(start, stop int) Span { return Span{start, stop, 1} }

// Step is Python's start:stop:step. As in PyTorch, it must be positive: see [Tensor.Flip].
func (s Span) Step(step int) Span { return Span{s.start, s.stop, step} }

var (
	getIndex = native.NewFunc("tensor.index")
	setIndex = native.NewFunc("tensor.set_index")
)

// Index is Python's t[indices]. Each index is one of these:
//
//   - an integer, which counts from the end if it is negative
//   - a [Slice], [All], [Ellipsis] or [NewAxis]
//   - a tensor or a Go slice, which may be nested, of integers (positions) or of bools (a mask)
//   - a bool, which adds a dimension of size 1 or 0
//
// With only the first two kinds, the result is a view of t.
func (t *Tensor) Index(indices ...any) *Tensor {
	encoded, made := encodeIndices(indices)
	defer freeAll(made)
	return (*Tensor)(getIndex.Call(t, encoded).Tensor(0))
}

// SetIndex is Python's t[indices] = value, where value is a number or a tensor that broadcasts to
// the shape of t.Index(indices...). It returns t.
func (t *Tensor) SetIndex(value any, indices ...any) *Tensor {
	encoded, made := encodeIndices(indices)
	defer freeAll(made)
	setIndex.Call(t, encoded, value)
	return t
}

func freeAll(tensors []*Tensor) {
	for _, t := range tensors {
		t.Free()
	}
}

// encodeIndices returns what the shim reads, and the tensors in it that stand for Go slices.
func encodeIndices(indices []any) (encoded []any, made []*Tensor) {
	encoded = make([]any, len(indices))
	for i, index := range indices {
		switch index := index.(type) {
		case IndexMark:
			if index < All || index > NewAxis {
				native.Fail("index %d: IndexMark(%d) is not All, Ellipsis or NewAxis", i, index)
			}
			encoded[i] = [...]any{All: []int{0, End, 1}, Ellipsis: "...", NewAxis: nil}[index]
		case Span:
			encoded[i] = []int{index.start, index.stop, index.step}
		case *Tensor:
			if index == nil {
				native.Fail("index %d is a nil tensor", i)
			}
			encoded[i] = index
		default:
			switch v := reflect.ValueOf(index); {
			case v.Kind() == reflect.Slice || v.Kind() == reflect.Array:
				made = append(made, indexTensor(v))
				encoded[i] = made[len(made)-1]
			case v.Kind() == reflect.Bool:
				encoded[i] = index
			case v.CanInt() || v.CanUint():
				encoded[i] = position(v)
			default:
				native.Fail("index %d is %T, not an integer, Slice, All, Ellipsis, NewAxis, tensor, slice or bool", i, index)
			}
		}
	}
	return encoded, made
}

func position(v reflect.Value) int64 {
	if v.CanInt() {
		return v.Int()
	}
	return int64(min(v.Uint(), math.MaxInt64)) // out of range, not negative
}

// indexTensor flattens nested slices one level at a time, and finds their shape on the way.
func indexTensor(list reflect.Value) *Tensor {
	if positions, ok := list.Interface().([]int); ok {
		return FromSlice(positions)
	}
	var shape []int
	level, element := []reflect.Value{list}, list.Type()
	for ; element.Kind() == reflect.Slice || element.Kind() == reflect.Array; element = element.Elem() {
		size := 0
		if len(level) > 0 {
			size = level[0].Len()
		}
		ragged := slices.ContainsFunc(level, func(row reflect.Value) bool { return row.Len() != size })
		if ragged || len(shape) == maxIndexDepth {
			native.Fail("a %s is an index only if its rows are equally long and it is at most %d deep", list.Type(), maxIndexDepth)
		}
		var next []reflect.Value
		for _, row := range level {
			for i := range size {
				next = append(next, row.Index(i))
			}
		}
		shape = append(shape, size)
		level = next
	}
	switch zero := reflect.Zero(element); {
	case element.Kind() == reflect.Bool:
		return FromSlice(mapped(level, reflect.Value.Bool), shape...)
	case !zero.CanInt() && !zero.CanUint():
		native.Fail("a %s is not an index: its elements must be integers or bools", list.Type())
	}
	return FromSlice(mapped(level, position), shape...)
}

// maxIndexDepth is libtorch's limit on dimensions.
const maxIndexDepth = 64

func mapped[From, To any](list []From, f func(From) To) []To {
	out := make([]To, len(list))
	for i, item := range list {
		out[i] = f(item)
	}
	return out
}
