package chat

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
)

// A jsonWriter is Python's json.dumps, which transformers puts in the place of Jinja's tojson.
type jsonWriter struct {
	builder
	ascii, sortKeys, indented bool
	indent, comma, colon      string
}

var notFinite = strings.NewReplacer("nan", "NaN", "inf", "Infinity")

func (r *renderer) toJSON(v value, a arguments) value {
	args := a.bind(0, "ensure_ascii", "indent", "separators", "sort_keys")
	w := jsonWriter{builder: builder{r: r}, ascii: args[0].IsTruthy(), sortKeys: args[3].IsTruthy(), comma: ", ", colon: ": "}
	if given(args[1]) {
		w.indented = true
		w.indent = r.indentation(args[1])
		w.comma = ","
	}
	if given(args[2]) {
		separators := r.unpack([]value{args[2], newInt(2)}).AsList()
		w.comma = r.string(separators.Get(0))
		w.colon = r.string(separators.Get(1))
	}
	w.write(v, 0)
	return w.value()
}

func (w *jsonWriter) write(v value, depth int) {
	w.r.descend(depth)
	switch k := w.r.kind(v); k {
	case noneKind:
		w.literal("null")
	case boolKind, intKind:
		w.literal(strings.ToLower(v.String()))
	case floatKind:
		w.literal(notFinite.Replace(formatFloat(v.AsFloat())))
	case stringKind, markupKind:
		w.literal(`"`)
		w.addMapped(w.r.string(v), w.escape)
		w.literal(`"`)
	case listKind, tupleKind:
		w.container("[", "]", v.AsList().Len(), depth, func(i int) { w.write(v.AsList().Get(i), depth+1) })
	case dictKind:
		keys := v.AsDict().Keys
		if w.sortKeys {
			keys = slices.Sorted(slices.Values(keys))
		}
		w.container("{", "}", len(keys), depth, func(i int) {
			w.write(jinja.NewString(keys[i]), depth)
			w.add(w.colon)
			w.write(v.AsDict().Data[keys[i]], depth+1)
		})
	default:
		fail("tojson cannot write a value of type %s: check that the messages and tools have the fields that the template reads", k)
	}
}

func (w *jsonWriter) container(opener, closer string, length, depth int, item func(i int)) {
	w.literal(opener)
	for i := range length {
		if i > 0 {
			w.add(w.comma)
		}
		w.newline(depth + 1)
		item(i)
	}
	if length > 0 {
		w.newline(depth)
	}
	w.literal(closer)
}

func (w *jsonWriter) newline(depth int) {
	if !w.indented {
		return
	}
	w.r.spend(depth)
	w.literal("\n")
	for range depth {
		w.add(w.indent)
	}
}

func (w *jsonWriter) escape(s string) string {
	escaped := make([]byte, 0, len(s))
	for _, c := range s {
		switch i := strings.IndexRune("\"\\\b\f\n\r\t", c); {
		case i >= 0:
			escaped = append(escaped, '\\', `"\bfnrt`[i])
		case c < ' ' || (w.ascii && c > '~'):
			for _, unit := range utf16.AppendRune(nil, c) {
				escaped = fmt.Appendf(escaped, `\u%04x`, unit)
			}
		default:
			escaped = utf8.AppendRune(escaped, c)
		}
	}
	return string(escaped)
}
