package torch

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// formatCells returns the text of each element, padded to a common width.
func formatCells(t *Tensor, precision int) (cells []string, width int) {
	switch dtype := t.DType(); {
	case dtype.IsComplex():
		values := ToSlice[complex128](t)
		cells, width = formatFloats(mapped(values, func(z complex128) float64 { return real(z) }), precision)
		parts, partWidth := formatFloats(mapped(values, func(z complex128) float64 { return imag(z) }), precision)
		for i, part := range parts {
			if part = strings.TrimSpace(part); part[0] != '-' {
				cells[i] += "+"
			}
			cells[i] += part + "j"
		}
		return cells, width + partWidth + 1
	case dtype.IsFloatingPoint():
		return formatFloats(ToSlice[float64](t), precision)
	case dtype == QInt8 || dtype == QUint8 || dtype == QInt32:
		return formatCells(Call("dequantize.self", t)[0].(*Tensor), precision)
	case dtype == Bool:
		cells = mapped(ToSlice[bool](t), func(b bool) string { return map[bool]string{true: "True", false: "False"}[b] })
	case dtype == Uint64:
		cells = mapped(ToSlice[uint64](t), func(n uint64) string { return strconv.FormatUint(n, 10) })
	default:
		cells = mapped(ToSlice[int](t), strconv.Itoa)
	}
	for _, cell := range cells {
		width = max(width, len(cell))
	}
	return padded(cells, width), width
}

// formatFloats picks one notation for all the values. Zeros, infinities and NaNs have no say in it.
func formatFloats(values []float64, precision int) (cells []string, width int) {
	ordinary := func(v float64) bool { return v != 0 && !math.IsInf(v, 0) && !math.IsNaN(v) }
	smallest, largest, whole := math.Inf(1), 0.0, true
	for _, v := range values {
		if ordinary(v) {
			smallest = min(smallest, math.Abs(v))
			largest = max(largest, math.Abs(v))
			whole = whole && v == math.Ceil(v)
		}
	}
	scientific := largest/smallest > 1e3 || largest > 1e8 || smallest < 1e-4
	width = 1
	cells = mapped(values, func(v float64) (cell string) {
		switch {
		case v != 0 && !ordinary(v):
			return strings.ToLower(strings.TrimPrefix(fmt.Sprint(v), "+"))
		case scientific:
			cell = strconv.FormatFloat(v, 'e', precision, 64)
		case whole:
			cell = strconv.FormatFloat(v, 'f', 0, 64) + "."
		default:
			cell = strconv.FormatFloat(v, 'f', precision, 64)
		}
		if v != 0 {
			width = max(width, len(cell))
		}
		return cell
	})
	return padded(cells, width), width
}

func padded(cells []string, width int) []string {
	return mapped(cells, func(cell string) string { return fmt.Sprintf("%*s", width, cell) })
}
