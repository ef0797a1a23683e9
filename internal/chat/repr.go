package chat

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
)

// str is Python's str(v), which is what a template prints.
func (r *renderer) str(v value) string {
	switch r.kind(v) {
	case stringKind:
		return v.AsString()
	case undefinedKind:
		return ""
	case markupKind:
		return r.str(r.end(jinja.NewList(v.AsList().Items), false))
	}
	b := builder{r: r}
	b.repr(v, 0)
	return b.finish()
}

func (b *builder) repr(v value, depth int) {
	b.r.descend(depth)
	switch k := b.r.kind(v); k {
	case undefinedKind, noneKind, boolKind, intKind:
		b.literal(v.String())
	case floatKind:
		b.literal(formatFloat(v.AsFloat()))
	case stringKind:
		b.reprString(v.AsString())
	case listKind:
		b.reprItems("[", v.AsList().Items, "]", depth)
	case tupleKind:
		closer := ")"
		if v.AsList().Len() == 1 {
			closer = ",)"
		}
		b.reprItems("(", v.AsList().Items, closer, depth)
	case dictKind:
		b.literal("{")
		for i, key := range v.AsDict().Keys {
			if i > 0 {
				b.literal(", ")
			}
			b.reprString(key)
			b.literal(": ")
			b.repr(v.AsDict().Data[key], depth+1)
		}
		b.literal("}")
	default:
		refuse("printing a value of type %s", k)
	}
}

func (b *builder) reprItems(opener string, items []value, closer string, depth int) {
	b.literal(opener)
	for i, item := range items {
		if i > 0 {
			b.literal(", ")
		}
		b.repr(item, depth+1)
	}
	b.literal(closer)
}

func (b *builder) reprString(s string) {
	quote := '\''
	if strings.Contains(s, "'") && !strings.Contains(s, `"`) {
		quote = '"'
	}
	b.literal(string(quote))
	b.addMapped(s, func(s string) string {
		var escaped []byte
		for _, c := range s {
			switch i := strings.IndexRune("\n\r\t", c); {
			case i >= 0:
				escaped = append(escaped, '\\', "nrt"[i])
			case c == quote || c == '\\':
				escaped = append(escaped, '\\', byte(c))
			case unicode.IsPrint(c):
				escaped = utf8.AppendRune(escaped, c)
			case c <= 0xff:
				escaped = fmt.Appendf(escaped, `\x%02x`, c)
			case c <= 0xffff:
				escaped = fmt.Appendf(escaped, `\u%04x`, c)
			default:
				escaped = fmt.Appendf(escaped, `\U%08x`, c)
			}
		}
		return string(escaped)
	})
	b.literal(string(quote))
}

// formatFloat is Python's repr of a float.
func formatFloat(f float64) string {
	switch size := math.Abs(f); {
	case math.IsNaN(f):
		return "nan"
	case math.IsInf(f, 1):
		return "inf"
	case math.IsInf(f, -1):
		return "-inf"
	case size >= 1e16 || (size < 1e-4 && size != 0):
		return strconv.FormatFloat(f, 'e', -1, 64)
	case f == math.Trunc(f):
		return strconv.FormatFloat(f, 'f', 1, 64)
	}
	return strconv.FormatFloat(f, 'f', -1, 64)
}
