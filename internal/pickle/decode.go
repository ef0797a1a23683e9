package pickle

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"math/big"
	"math/bits"
	"slices"
)

// Errors of [Decode], beside [io.ErrUnexpectedEOF]. Any other means that the data is not a pickle.
var (
	ErrTooLong  = errors.New("the pickle has too many instructions")
	ErrProtocol = errors.New("the pickle's protocol is not one of 2 to 5")
)

// Pickle is what [Decode] found.
type Pickle struct {
	Value   any
	Globals []Global  // every one that was named, in order
	Objects []*Object // every one that was made, in order
}

// Decode parses a pickle of at most limit instructions. A []byte in the result is part of data.
// After an error, Globals and Objects hold those that came before it.
func Decode(data []byte, limit int) (Pickle, error) {
	if len(data) >= 2 && (data[0] != opProto || data[1] < 2 || data[1] > 5) {
		return Pickle{}, ErrProtocol
	}
	d := decoder{rest: data, memo: map[uint64]any{}}
	for range limit {
		at := len(data) - len(d.rest)
		op := byte(d.uint(1))
		if op == opStop {
			d.Value = d.pop()
		} else if d.err == nil {
			d.step(op)
		}
		if d.err != nil {
			return d.Pickle, fmt.Errorf("at byte %d: %w", at, d.err)
		}
		if op == opStop {
			return d.Pickle, nil
		}
	}
	return d.Pickle, ErrTooLong
}

// decoder keeps its first error, and its methods return harmless values after one.
type decoder struct {
	Pickle
	rest  []byte
	stack []any
	marks []int
	memo  map[uint64]any
	err   error
}

func (d *decoder) fail(format string, args ...any) {
	if d.err == nil {
		d.err = fmt.Errorf(format, args...)
	}
}

func (d *decoder) step(op byte) {
	if v, ok := d.literal(op); ok {
		d.push(v)
		return
	}
	switch op {
	case opProto:
		d.take(1)
	case opFrame:
		d.take(8)
	case opMark:
		d.marks = append(d.marks, len(d.stack))
	case opPop:
		d.pop()
	case opPopMark:
		d.popMark()
	case opBinPut:
		d.memo[d.uint(1)] = d.top()
	case opLongBinPut:
		d.memo[d.uint(4)] = d.top()
	case opMemoize:
		d.memo[uint64(len(d.memo))] = d.top()
	case opBinGet:
		d.recall(d.uint(1))
	case opLongBinGet:
		d.recall(d.uint(4))
	case opTuple:
		d.push(Tuple(d.popMark()))
	case opTuple1, opTuple2, opTuple3:
		d.push(Tuple(d.popN(int(op-opTuple1) + 1)))
	case opFrozenSet:
		d.push(&List{d.popMark()})
	case opAppend:
		d.appendItems(d.popN(1))
	case opAppends, opAddItems:
		d.appendItems(d.popMark())
	case opSetItem:
		d.setItems(d.popN(2))
	case opSetItems:
		d.setItems(d.popMark())
	case opGlobal:
		d.global(d.line(), d.line())
	case opStackGlobal:
		name := popAs[string](d)
		d.global(popAs[string](d), name)
	case opNewObjEx:
		d.pop() // keyword arguments
		fallthrough
	case opReduce, opNewObj:
		args := popAs[Tuple](d)
		object := &Object{Func: popAs[Global](d), Args: args}
		d.Objects = append(d.Objects, object)
		d.push(object)
	case opBuild:
		state := d.pop()
		if object := popAs[*Object](d); object != nil {
			object.State = state
			d.push(object)
		}
	case opBinPersID:
		d.push(Persistent{d.pop()})
	default:
		d.fail("unknown instruction %#02x", op)
	}
}

// literal reads an instruction that needs nothing from the stack.
func (d *decoder) literal(op byte) (any, bool) {
	switch op {
	case opNone:
		return nil, true
	case opNewTrue, opNewFalse:
		return op == opNewTrue, true
	case opBinInt1:
		return int(d.uint(1)), true
	case opBinInt2:
		return int(d.uint(2)), true
	case opBinInt:
		return int(int32(d.uint(4))), true
	case opLong1:
		return integer(d.counted(1)), true
	case opLong4:
		return integer(d.counted(4)), true
	case opBinFloat:
		return math.Float64frombits(bits.ReverseBytes64(d.uint(8))), true // the one big-endian field
	case opShortBinUnicode, opShortBinString:
		return string(d.counted(1)), true
	case opBinUnicode, opBinString:
		return string(d.counted(4)), true
	case opBinUnicode8:
		return string(d.counted(8)), true
	case opShortBinBytes:
		return d.counted(1), true
	case opBinBytes:
		return d.counted(4), true
	case opBinBytes8, opByteArray8:
		return d.counted(8), true
	case opEmptyTuple:
		return Tuple{}, true
	case opEmptyList, opEmptySet:
		return &List{}, true
	case opEmptyDict:
		return &Dict{}, true
	}
	return nil, false
}

// integer reads little-endian two's complement.
func integer(data []byte) any {
	data = slices.Clone(data)
	slices.Reverse(data)
	n := new(big.Int).SetBytes(data)
	if len(data) > 0 && data[0] >= 0x80 {
		n.Sub(n, new(big.Int).Lsh(big.NewInt(1), uint(8*len(data))))
	}
	if n.IsInt64() {
		return int(n.Int64())
	}
	return n
}

func (d *decoder) take(n uint64) []byte {
	if n > uint64(len(d.rest)) {
		d.fail("%w", io.ErrUnexpectedEOF)
		return nil
	}
	data := d.rest[:n:n]
	d.rest = d.rest[n:]
	return data
}

func (d *decoder) uint(width uint64) uint64 {
	var word [8]byte
	copy(word[:], d.take(width))
	return binary.LittleEndian.Uint64(word[:])
}

func (d *decoder) counted(width uint64) []byte { return d.take(d.uint(width)) }

func (d *decoder) line() string {
	line, rest, ok := bytes.Cut(d.rest, []byte("\n"))
	if !ok {
		d.fail("%w", io.ErrUnexpectedEOF)
	}
	d.rest = rest
	return string(line)
}

func (d *decoder) push(v any) { d.stack = append(d.stack, v) }

// has reports whether there are n values above the last mark.
func (d *decoder) has(n int) bool {
	if len(d.marks) > 0 {
		n += d.marks[len(d.marks)-1]
	}
	if n > len(d.stack) {
		d.fail("too few values on the stack")
	}
	return n <= len(d.stack)
}

func (d *decoder) top() any {
	if !d.has(1) {
		return nil
	}
	return d.stack[len(d.stack)-1]
}

func (d *decoder) pop() any {
	v := d.top()
	if d.err == nil {
		d.stack = d.stack[:len(d.stack)-1]
	}
	return v
}

func popAs[T any](d *decoder) T {
	v := d.pop()
	typed, ok := v.(T)
	if !ok {
		d.fail("found %T in place of %T", v, typed)
	}
	return typed
}

func (d *decoder) popN(n int) []any {
	if !d.has(n) {
		return nil
	}
	items := append([]any{}, d.stack[len(d.stack)-n:]...)
	d.stack = d.stack[:len(d.stack)-n]
	return items
}

func (d *decoder) popMark() []any {
	if len(d.marks) == 0 {
		d.fail("no mark on the stack")
		return nil
	}
	items := d.popN(len(d.stack) - d.marks[len(d.marks)-1])
	d.marks = d.marks[:len(d.marks)-1]
	return items
}

func (d *decoder) recall(key uint64) {
	v, ok := d.memo[key]
	if !ok {
		d.fail("no value number %d", key)
	}
	d.push(v)
}

func (d *decoder) global(module, name string) {
	if d.err == nil {
		d.Globals = append(d.Globals, Global{module, name})
		d.push(Global{module, name})
	}
}

func (d *decoder) appendItems(items []any) {
	switch target := d.top().(type) {
	case *List:
		target.Items = append(target.Items, items...)
	case *Object:
		target.Appended = append(target.Appended, items...)
	default:
		d.fail("cannot append to %T", target)
	}
}

func (d *decoder) setItems(items []any) {
	if len(items)%2 != 0 {
		d.fail("a key has no value")
		return
	}
	switch target := d.top().(type) {
	case *Dict:
		target.Items = append(target.Items, items...)
	case *Object:
		target.Items = append(target.Items, items...)
	default:
		d.fail("cannot set an item of %T", target)
	}
}
