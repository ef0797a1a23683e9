package torch

// Option is an optional argument of an operator: an [Arg], or a [DType], [Device], [Layout],
// [MemoryFormat] or [*Generator], each of which goes to the argument of its kind. An operator's
// comment shows what it takes. A nil Option is ignored.
type Option interface{ option() }

func (DType) option()        {}
func (Device) option()       {}
func (Layout) option()       {}
func (MemoryFormat) option() {}
func (*Generator) option()   {}
func (namedArg) option()     {}

type namedArg struct {
	name  string
	value any
}

// Arg sets the argument with this name in the operator's schema, as a keyword does in Python. One
// integer may stand for a list of equal ones, as in Arg("stride", 2).
func Arg(name string, value any) Option { return namedArg{name, value} }

// Dim sets the argument "dim".
func Dim(dims ...int) Option {
	if len(dims) == 1 {
		return Arg("dim", dims[0])
	}
	return Arg("dim", dims)
}

// KeepDim makes a reduction keep the reduced dimensions, with size 1.
func KeepDim() Option { return Arg("keepdim", true) }

// Scalar is a Go bool, integer, float or complex number. As in Python, its kind counts: an integer
// tensor plus 1 stays an integer tensor, and plus 1.0 does not.
type Scalar = any

// Layout says whether a tensor is dense or sparse, and how.
type Layout uint8

// The layouts.
const (
	Strided   Layout = 0
	SparseCOO Layout = 1
	SparseCSR Layout = 2
	SparseCSC Layout = 4
	SparseBSR Layout = 5
	SparseBSC Layout = 6
)

// MemoryFormat is the order of a dense tensor's dimensions in memory.
type MemoryFormat uint8

// The memory formats.
const (
	ContiguousFormat MemoryFormat = iota
	PreserveFormat
	ChannelsLast
	ChannelsLast3D
)
