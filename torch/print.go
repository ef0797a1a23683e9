package torch

import (
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
)

// These are PyTorch's defaults.
const (
	printPrecision = 4
	printWidth     = 80
	printLimit     = 1000 // elements, above which only the edges are shown
	printEdge      = 3
	printOpening   = "tensor("
)

// maxPrinted stops a tensor with many short dimensions, which has no edges to cut to.
const maxPrinted = 1 << 20

var gradFn = native.NewFunc("autograd.grad_fn")

// String shows t as PyTorch does: all of it up to 1,000 elements, and else three from each end of
// each dimension. It never panics, also if t is nil or freed.
func (t *Tensor) String() string { return t.text(printPrecision, false) }

// Format implements [fmt.Formatter]. A precision, as in %.2v, sets the digits after the point, and
// %+v shows up to a million elements.
func (t *Tensor) Format(s fmt.State, _ rune) {
	precision, ok := s.Precision()
	if !ok {
		precision = printPrecision
	}
	_, _ = io.WriteString(s, t.text(precision, s.Flag('+')))
}

func (t *Tensor) text(precision int, whole bool) (text string) {
	switch {
	case t == nil:
		return "<nil>"
	case !t.native().Alive():
		return "tensor(<freed>)"
	}
	err := Try(func() {
		Scope(func() {
			elements, shapeShown := t.printElements(precision, whole)
			text = withNotes(printOpening+elements, t.printNotes(shapeShown))
		})
	})
	if err != nil {
		return fmt.Sprintf("tensor(<%v>)", err)
	}
	return text
}

// printElements also reports whether the text makes the shape plain.
func (t *Tensor) printElements(precision int, whole bool) (text string, shapeShown bool) {
	count := t.Numel()
	switch {
	case t.Device() == Meta || t.Layout() != Strided:
		return "...", false
	case count == 0:
		return "[]", t.Dim() == 1
	}
	shown, cut := t.Detach(), make([]bool, t.Dim())
	if count > maxPrinted || count > printLimit && !whole {
		kept := 1
		for dim, size := range t.Shape() {
			cut[dim] = size > 2*printEdge
			kept *= min(size, 2*printEdge)
		}
		if kept > maxPrinted {
			return "...", false
		}
		shown = edgesOf(shown, cut)
	}
	cells, width := formatCells(shown, precision)
	return layOut(cells, shown.Shape(), cut, width, len(printOpening)), true
}

// edgesOf returns the first and last entries of each dimension that is cut. It views such a dimension
// as two runs of printEdge entries, so that a huge tensor costs no more to print than a small one.
func edgesOf(t *Tensor, cut []bool) *Tensor {
	var shape, strides, merged []int
	for dim, size := range t.Shape() {
		stride := t.Strides()[dim]
		if cut[dim] {
			shape = append(shape, 2, printEdge)
			strides = append(strides, (size-printEdge)*stride, stride)
			size = 2 * printEdge
		} else {
			shape = append(shape, size)
			strides = append(strides, stride)
		}
		merged = append(merged, size)
	}
	return Call("as_strided", t, shape, strides)[0].(*Tensor).Reshape(merged...)
}

func layOut(cells []string, shape []int, cut []bool, width, indent int) string {
	if len(shape) == 0 {
		return cells[0]
	}
	var parts []string
	for part := range slices.Chunk(cells, len(cells)/shape[0]) {
		parts = append(parts, layOut(part, shape[1:], cut[1:], width, indent+1))
	}
	gap := "..."
	if len(shape) == 1 {
		gap = " ..."
	}
	if cut[0] {
		parts = slices.Insert(parts, printEdge, gap)
	}
	if len(shape) == 1 {
		lines := slices.Collect(slices.Chunk(parts, max(1, (printWidth-indent)/(width+len(", ")))))
		parts = mapped(lines, func(line []string) string { return strings.Join(line, ", ") })
	}
	return "[" + strings.Join(parts, ","+strings.Repeat("\n", max(1, len(shape)-1))+strings.Repeat(" ", indent+1)) + "]"
}

var layoutNames = map[Layout]string{
	SparseCOO: "sparse_coo", SparseCSR: "sparse_csr", SparseCSC: "sparse_csc", SparseBSR: "sparse_bsr", SparseBSC: "sparse_bsc",
}

// printNotes lists what the elements do not tell.
func (t *Tensor) printNotes(shapeShown bool) (notes []string) {
	if device := t.Device(); device != CPU {
		notes = append(notes, fmt.Sprintf("device='%s'", device))
	}
	if !shapeShown {
		sizes := strings.Join(mapped(t.Shape(), strconv.Itoa), ", ")
		if t.Dim() == 1 {
			sizes += ","
		}
		notes = append(notes, "size=("+sizes+")")
	}
	dtype := t.DType()
	evident := shapeShown && t.Numel() > 0 && (dtype == Int64 || dtype == Bool || dtype == Complex64)
	if dtype != Float32 && !evident {
		notes = append(notes, "dtype=torch."+dtype.String())
	}
	if name, ok := layoutNames[t.Layout()]; ok {
		notes = append(notes, "layout=torch."+name)
	}
	if node := gradFn.Call(t).String(0); strings.Contains(node, "GoFunction") {
		notes = append(notes, "grad_fn=<Function>")
	} else if node != "" {
		notes = append(notes, "grad_fn=<"+node[strings.LastIndex(node, ":")+1:]+">")
	} else if t.RequiresGrad() {
		notes = append(notes, "requires_grad=True")
	}
	return notes
}

func withNotes(text string, notes []string) string {
	column := len(text) - strings.LastIndex(text, "\n") + 1
	for _, note := range notes {
		if column += len(", ") + len(note); column > printWidth {
			text += ",\n" + strings.Repeat(" ", len(printOpening)) + note
			column = len(printOpening) + len(note)
		} else {
			text += ", " + note
		}
	}
	return text + ")"
}
