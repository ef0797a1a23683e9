package torch

import "encoding/json"

// NamedTensor is a parameter or a buffer, with PyTorch's key for it, such as "fc1.weight".
type NamedTensor struct {
	Name   string
	Tensor *Tensor
}

// State is what an optimizer, a schedule, a loader or any other part of a run must save in order to
// go on exactly where it was. Such a part has two methods:
//
//	State() (torch.State, error)
//	LoadState(torch.State) error
//
// State may return its live tensors, which the caller must neither change nor free. LoadState
// copies what it needs, and changes nothing if it fails.
type State struct {
	Tensors map[string]*Tensor
	Values  json.RawMessage // everything else, or nil
}
