package table

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"math"
	"math/big"
	"reflect"
	"strconv"
	"time"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/format"
)

// valueWriter appends a Parquet value, given in its plain encoding, as JSON.
type valueWriter func(text, value []byte) ([]byte, error)

// writerOf chooses how to write a column's values for a shape, which is nil for one that takes anything.
func writerOf(typ parquet.Type, s *shape) valueWriter {
	var logical format.LogicalTypeValue
	if annotation := typ.LogicalType(); annotation != nil {
		logical = annotation.Value
	}
	wantsText := s != nil && s.typ.Kind() == reflect.String
	wantsBytes := s != nil && s.isBytes()
	if _, isJSON := logical.(*format.JsonType); isJSON && !wantsText && !wantsBytes {
		return writeJSON
	}
	write := appenderOf(typ.Kind(), logical, wantsText, wantsBytes)
	return func(text, value []byte) ([]byte, error) { return write(text, value), nil }
}

func writeJSON(text, value []byte) ([]byte, error) {
	if err := checkSyntax(value); err != nil {
		return nil, fmt.Errorf("is not valid JSON: %w", err)
	}
	return append(text, bytes.TrimSpace(value)...), nil
}

func appenderOf(kind parquet.Kind, logical format.LogicalTypeValue, wantsText, wantsBytes bool) func(text, value []byte) []byte {
	switch logical := logical.(type) {
	case *format.StringType, *format.EnumType:
		wantsText = !wantsBytes
	case *format.IntType:
		if !logical.IsSigned {
			return func(text, value []byte) []byte { return strconv.AppendUint(text, unsigned(value), 10) }
		}
	case *format.Float16Type:
		return func(text, value []byte) []byte { return appendFloat(text, halfFloat(value)) }
	case *format.DecimalType:
		return func(text, value []byte) []byte { return appendDecimal(text, value, kind, logical.Scale) }
	case *format.DateType:
		return func(text, value []byte) []byte { return appendTime(text, time.Unix(signed(value)*secondsInDay, 0)) }
	case *format.TimestampType:
		perSecond := int64(time.Second / logical.Unit.Value.Duration())
		return func(text, value []byte) []byte {
			return appendTime(text, time.Unix(signed(value)/perSecond, signed(value)%perSecond*(1e9/perSecond)))
		}
	case *format.UUIDType:
		if !wantsBytes {
			return func(text, v []byte) []byte {
				return fmt.Appendf(text, `"%x-%x-%x-%x-%x"`, v[:4], v[4:6], v[6:8], v[8:10], v[10:])
			}
		}
	}
	return plainAppender(kind, wantsText)
}

func plainAppender(kind parquet.Kind, wantsText bool) func(text, value []byte) []byte {
	switch kind {
	case parquet.Boolean:
		return func(text, value []byte) []byte { return strconv.AppendBool(text, value[0] != 0) }
	case parquet.Int32, parquet.Int64:
		return func(text, value []byte) []byte { return strconv.AppendInt(text, signed(value), 10) }
	case parquet.Float:
		return func(text, value []byte) []byte {
			return appendFloat(text, float64(math.Float32frombits(uint32(unsigned(value)))))
		}
	case parquet.Double:
		return func(text, value []byte) []byte { return appendFloat(text, math.Float64frombits(unsigned(value))) }
	case parquet.Int96: // Spark's timestamp: nanoseconds, and a Julian day
		const julian1970 = 2440588
		return func(text, value []byte) []byte {
			return appendTime(text, time.Unix((signed(value[8:])-julian1970)*secondsInDay, signed(value[:8])))
		}
	}
	if wantsText {
		return appendText
	}
	return func(text, value []byte) []byte {
		return append(base64.StdEncoding.AppendEncode(append(text, '"'), value), '"')
	}
}

const secondsInDay = 24 * 60 * 60

func unsigned(value []byte) uint64 {
	if len(value) == 4 {
		return uint64(binary.LittleEndian.Uint32(value))
	}
	return binary.LittleEndian.Uint64(value)
}

func signed(value []byte) int64 {
	if len(value) == 4 {
		return int64(int32(unsigned(value)))
	}
	return int64(unsigned(value))
}

func halfFloat(value []byte) float64 {
	bits := binary.LittleEndian.Uint16(value)
	sign, exponent, fraction := 1-2*float64(bits>>15), int(bits>>10&31), float64(bits&1023)
	switch {
	case exponent == 0:
		return sign * math.Ldexp(fraction, -24)
	case exponent < 31:
		return sign * math.Ldexp(1024+fraction, exponent-25)
	case fraction == 0:
		return math.Inf(int(sign))
	}
	return math.NaN()
}

// appendFloat writes as Python does, so that a float never looks like an integer.
func appendFloat(text []byte, number float64) []byte {
	switch {
	case math.IsInf(number, 1):
		return append(text, "Infinity"...)
	case math.IsInf(number, -1):
		return append(text, "-Infinity"...)
	case number == math.Trunc(number) && math.Abs(number) < 1e16:
		return strconv.AppendFloat(text, number, 'f', 1, 64)
	}
	return strconv.AppendFloat(text, number, 'g', -1, 64)
}

func appendDecimal(text, value []byte, kind parquet.Kind, scale int32) []byte {
	digits := new(big.Int)
	if kind == parquet.Int32 || kind == parquet.Int64 {
		digits.SetInt64(signed(value))
	} else {
		digits.SetBytes(value) // big-endian two's complement
		if len(value) > 0 && value[0] >= 0x80 {
			digits.Sub(digits, new(big.Int).Lsh(big.NewInt(1), uint(8*len(value))))
		}
	}
	text = digits.Append(text, 10)
	if scale == 0 {
		return text
	}
	return fmt.Appendf(text, "e%d", -scale)
}

func appendTime(text []byte, t time.Time) []byte {
	return append(t.UTC().AppendFormat(append(text, '"'), time.RFC3339Nano), '"')
}

// appendText quotes text. Unlike encoding/json it leaves invalid UTF-8 for [checkUnicode] to find.
func appendText(text, value []byte) []byte {
	text = append(text, '"')
	start := 0
	for i, b := range value {
		if b >= ' ' && b != '"' && b != '\\' {
			continue
		}
		text = append(text, value[start:i]...)
		start = i + 1
		switch {
		case b == '\n':
			text = append(text, `\n`...)
		case b < ' ':
			text = fmt.Appendf(text, `\u%04x`, b)
		default:
			text = append(text, '\\', b)
		}
	}
	return append(append(text, value[start:]...), '"')
}
