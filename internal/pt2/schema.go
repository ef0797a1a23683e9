package pt2

import (
	"encoding/json"
)

// The types in this file mirror the JSON of torch.export's schema, as far as Gallop reads it.

// schemaMajor changes when PyTorch breaks the format. A later minor version only adds to it.
const schemaMajor = 8

// Program is models/model.json.
type Program struct {
	Module struct {
		Graph     Graph
		Signature struct {
			Inputs  []Role `json:"input_specs"`
			Outputs []Role `json:"output_specs"`
		}
		// Modules lists the module itself and all its parts, in the order of named_modules().
		Modules []struct {
			Path      string `json:"fqn"`
			Signature *callSignature
		} `json:"module_call_graph"`
		Tuples map[string]struct {
			Fields []string `json:"field_names"`
		} `json:"treespec_namedtuple_fields"`
	} `json:"graph_module"`
	Ranges       map[string]Range `json:"range_constraints"`
	Guards       []string         `json:"guards_code"` // conditions on the inputs, in Python
	TorchVersion string           `json:"torch_version"`
}

// Range bounds a symbol. A nil end is open.
type Range struct {
	Min *int `json:"min_val"`
	Max *int `json:"max_val"`
}

// Graph is a list of operations, each of which names its results.
type Graph struct {
	Inputs, Outputs []Argument
	Nodes           []Node
	Tensors         map[string]TensorMeta `json:"tensor_values"`
	Ints            map[string]Size       `json:"sym_int_values"`
	Bools           map[string]struct{}   `json:"sym_bool_values"`
}

// Node is one operation.
type Node struct {
	Target string
	Inputs []struct {
		Name string
		Arg  Argument
	}
	Outputs  []Argument
	Metadata struct {
		Stack string `json:"nn_module_stack"`
	}
}

// TensorMeta describes a tensor as it was in the export.
type TensorMeta struct {
	DType          scalarType
	Sizes, Strides []Size
	Offset         Size `json:"storage_offset"`
	RequiresGrad   bool `json:"requires_grad"`
	Device         Device
	Layout         int
}

// Size is a number or a formula.
type Size struct {
	Int        int `json:"as_int"`
	Expression struct {
		Text string `json:"expr_str"`
	} `json:"as_expr"`
}

// Role says what one of a graph's inputs or outputs is.
type Role struct {
	Kind       string // such as "parameter", "user_input" or "buffer_mutation"
	Name       string // of the parameter, buffer, constant or input that it is or replaces
	Persistent bool
}

// UnmarshalJSON reads a union, which is an object with one key.
func (r *Role) UnmarshalJSON(data []byte) error {
	var union map[string]struct {
		Parameter  string `json:"parameter_name"`
		Buffer     string `json:"buffer_name"`
		Constant   string `json:"tensor_constant_name"`
		Input      string `json:"user_input_name"`
		Persistent bool
	}
	err := json.Unmarshal(data, &union)
	if err == nil && len(union) != 1 {
		return errUnion
	}
	for kind, role := range union {
		*r = Role{kind, role.Parameter + role.Buffer + role.Constant + role.Input, role.Persistent}
	}
	return err
}
