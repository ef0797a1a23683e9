package pickle

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/big"
	"slices"
	"strings"
	"unicode/utf8"
)

// Encode writes a value that does not contain itself, in the part of protocol 2 that PyTorch's
// weights-only loader reads. An [*Object] that occurs twice is written once. Its Items and State
// are not written.
func Encode(value any) ([]byte, error) {
	e := encoder{out: []byte{opProto, 2}, memo: map[*Object]uint32{}}
	e.value(value)
	return append(e.out, opStop), e.err
}

type encoder struct {
	out  []byte
	memo map[*Object]uint32
	err  error
}

func (e *encoder) op(ops ...byte) { e.out = append(e.out, ops...) }

func (e *encoder) op4(op byte, n uint32) {
	e.out = binary.LittleEndian.AppendUint32(append(e.out, op), n)
}

func (e *encoder) value(value any) {
	switch v := value.(type) {
	case nil:
		e.op(opNone)
	case bool:
		if v {
			e.op(opNewTrue)
		} else {
			e.op(opNewFalse)
		}
	case int:
		e.int(v)
	case *big.Int:
		e.long(v)
	case float64:
		e.out = binary.BigEndian.AppendUint64(append(e.out, opBinFloat), math.Float64bits(v))
	case string:
		if !utf8.ValidString(v) || len(v) > math.MaxInt32 {
			e.err = fmt.Errorf("the string %.40q is not valid UTF-8 of less than 2 GiB", v)
		}
		e.op4(opBinUnicode, uint32(len(v)))
		e.out = append(e.out, v...)
	case []byte: // protocol 2 has no bytes
		var text strings.Builder
		for _, b := range v {
			text.WriteRune(rune(b))
		}
		e.object(&Object{Func: Global{"_codecs", "encode"}, Args: Tuple{text.String(), "latin1"}})
	case Tuple:
		e.marked(v, opTuple)
	case *List:
		e.op(opEmptyList)
		e.marked(v.Items, opAppends)
	case *Dict:
		e.op(opEmptyDict)
		e.marked(v.Items, opSetItems)
	case Global:
		e.out = fmt.Appendf(e.out, "%c%s\n%s\n", opGlobal, v.Module, v.Name)
	case *Object:
		e.object(v)
	case Persistent:
		e.value(v.ID)
		e.op(opBinPersID)
	default:
		e.err = fmt.Errorf("cannot pickle a %T", v)
	}
}

func (e *encoder) marked(items []any, end byte) {
	e.op(opMark)
	for _, item := range items {
		e.value(item)
	}
	e.op(end)
}

func (e *encoder) object(object *Object) {
	if key, ok := e.memo[object]; ok {
		e.op4(opLongBinGet, key)
		return
	}
	e.value(object.Func)
	e.value(object.Args)
	e.op(opReduce)
	key := uint32(len(e.memo))
	e.memo[object] = key
	e.op4(opLongBinPut, key)
}

func (e *encoder) int(n int) {
	switch {
	case 0 <= n && n <= math.MaxUint8:
		e.op(opBinInt1, byte(n))
	case math.MinInt32 <= n && n <= math.MaxInt32:
		e.op4(opBinInt, uint32(n))
	default:
		e.long(big.NewInt(int64(n)))
	}
}

func (e *encoder) long(n *big.Int) {
	size := n.BitLen()/8 + 1
	if size > math.MaxUint8 {
		e.err = fmt.Errorf("an integer of %d bits is too large", n.BitLen())
		return
	}
	modulus := new(big.Int).Lsh(big.NewInt(1), uint(8*size))
	data := new(big.Int).Mod(n, modulus).FillBytes(make([]byte, size))
	slices.Reverse(data)
	e.op(opLong1, byte(size))
	e.op(data...)
}
