package pt2

import (
	"encoding/json"
	"errors"
	"strconv"
	"strings"

	"github.com/gallop-ml/gallop/torch"
)

// Argument is what a node takes or gives. Its Value is nil, a bool, int, float64, complex128, string,
// torch.DType, torch.Layout, torch.MemoryFormat, [Device], [Ref], [Subgraph] or [Unknown], or a []any of these.
type Argument struct{ Value any }

// Ref names a tensor or a number that the graph computes.
type Ref struct {
	Name   string
	Tensor bool
}

// Device is where something was in the export.
type Device struct{ Type string }

// Unknown describes an argument that Gallop cannot pass.
type Unknown string

// Subgraph is a graph that is still JSON, so that its reader decides how deep to go.
type Subgraph []byte

// Graph decodes it.
func (s Subgraph) Graph() (*Graph, error) {
	var named struct{ Graph Graph }
	err := decode("a subgraph", s, &named)
	return &named.Graph, err
}

var errUnion = errors.New("a value is not of exactly one kind")

// UnmarshalJSON reads a union, whose one key is the kind of its value.
func (a *Argument) UnmarshalJSON(data []byte) (err error) {
	kind, body, err := openUnion(data)
	if err == nil {
		a.Value, err = decodeKind(kind, body)
	}
	return err
}

func openUnion(data []byte) (kind string, body []byte, err error) {
	var union map[string]json.RawMessage
	if err := json.Unmarshal(data, &union); err != nil {
		return "", nil, err
	}
	if len(union) == 1 {
		for kind, body := range union {
			return strings.TrimPrefix(kind, "as_"), body, nil
		}
	}
	return "", nil, errUnion
}

var listsOf = map[string]string{
	"tensors": "tensor", "optional_tensors": "optional_tensor", "nested_tensors": "tensors",
	"ints": "int", "floats": "float", "bools": "bool", "strings": "string", "int_lists": "ints", "float_lists": "floats",
	"sym_ints": "sym_int", "sym_floats": "sym_float", "sym_bools": "sym_bool",
}

func decodeKind(kind string, body []byte) (any, error) {
	switch kind {
	case "none":
		return nil, nil
	case "bool":
		return decodeAs[bool](body)
	case "int":
		return decodeAs[int](body)
	case "string":
		return decodeAs[string](body)
	case "device":
		return decodeAs[Device](body)
	case "float":
		x, err := decodeAs[float](body)
		return float64(x), err
	case "complex":
		z, err := decodeAs[struct{ Real, Imag float }](body)
		return complex(float64(z.Real), float64(z.Imag)), err
	case "tensor":
		ref, err := decodeAs[struct{ Name string }](body)
		return Ref{ref.Name, true}, err
	case "optional_tensor", "sym_int", "sym_float", "sym_bool":
		return decodeEither(body)
	case "scalar_type":
		return decodeCode(kind, body, dtypes)
	case "layout":
		return decodeCode(kind, body, layouts)
	case "memory_format":
		return decodeCode(kind, body, memoryFormats)
	case "graph":
		return Subgraph(body), nil
	}
	if listsOf[kind] == "" {
		return Unknown(kind), nil
	}
	items, err := decodeAs[[]json.RawMessage](body)
	list := make([]any, len(items))
	for i := 0; i < len(list) && err == nil; i++ {
		list[i], err = decodeKind(listsOf[kind], items[i])
	}
	return list, err
}

// decodeEither reads a union of a name and a constant.
func decodeEither(data []byte) (any, error) {
	kind, body, err := openUnion(data)
	switch kind {
	case "name":
		name, err := decodeAs[string](body)
		return Ref{Name: name}, err
	case "tensor", "none", "int", "float", "bool":
		return decodeKind(kind, body)
	}
	return Unknown(kind), err
}

func decodeAs[T any](body []byte) (value T, err error) {
	err = json.Unmarshal(body, &value)
	return value, err
}

func decodeCode[Code ~int, T any](kind string, body []byte, table map[Code]T) (any, error) {
	code, err := decodeAs[Code](body)
	if value, known := table[code]; known {
		return value, err
	}
	return Unknown(kind + " " + strconv.Itoa(int(code))), err
}

// float is a number, or in quotes one that JSON lacks.
type float float64

func (f *float) UnmarshalJSON(data []byte) error {
	x, err := strconv.ParseFloat(strings.Trim(string(data), `"`), 64)
	*f = float(x)
	return err
}

// The format has codes of its own, which are not libtorch's.

type scalarType int

// Torch returns 0 for a code that is not known.
func (s scalarType) Torch() torch.DType { return dtypes[s] }

var dtypes = map[scalarType]torch.DType{
	1: torch.Uint8, 2: torch.Int8, 3: torch.Int16, 4: torch.Int32, 5: torch.Int64,
	6: torch.Float16, 7: torch.Float32, 8: torch.Float64, 9: torch.Complex32, 10: torch.Complex64, 11: torch.Complex128,
	12: torch.Bool, 13: torch.BFloat16, 28: torch.Uint16, 29: torch.Float8E4M3FN, 30: torch.Float8E5M2,
	31: torch.Float8E4M3FNUZ, 32: torch.Float8E5M2FNUZ, 33: torch.Float8E8M0FNU, 34: torch.Uint32, 35: torch.Uint64,
}

const strided = 7

var layouts = map[int]torch.Layout{
	1: torch.SparseCOO, 2: torch.SparseCSR, 3: torch.SparseCSC, 4: torch.SparseBSR, 5: torch.SparseBSC, strided: torch.Strided,
}

var memoryFormats = map[int]torch.MemoryFormat{
	1: torch.ContiguousFormat, 2: torch.ChannelsLast, 3: torch.ChannelsLast3D, 4: torch.PreserveFormat,
}
