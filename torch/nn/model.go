package nn

import (
	"iter"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// NamedModule is a part of a model whose name is known only at run time. A field of type []NamedModule
// adds each under its name, in order, as PyTorch's ModuleDict does. A map would sort them.
type NamedModule struct {
	Name   string
	Module any
}

// NewParameter returns a trainable tensor that shares value's elements and belongs to no scope.
func NewParameter(value *torch.Tensor) *torch.Tensor {
	return markLearnable(torch.Tidy(func() *torch.Tensor { return value.Detach().SetRequiresGrad(true).Keep() }))
}

// NewBuffer returns a tensor for a field that is tagged `nn:",buffer"`. It shares value's elements
// and belongs to no scope.
func NewBuffer(value *torch.Tensor) *torch.Tensor { return value.Detach().Keep() }

// Parameters returns the model's parameters in PyTorch's order, frozen ones included. A tied one
// appears once, under its first name. The handles are the model's own: do not free them.
func Parameters(model any) []torch.NamedTensor {
	parameters := survey(model).distinct(parameterRole)
	for _, p := range parameters {
		var leaf bool
		about(p.Name, func() { leaf = p.Tensor.IsLeaf() })
		if !leaf {
			native.Fail("nn: %q is computed from other tensors, so it cannot be trained: make it with NewParameter, or tag its field `nn:\"-\"`", p.Name)
		}
	}
	return parameters
}

// about names a tensor in the error that f panics with.
func about(name string, f func()) {
	if err := torch.Try(f); err != nil {
		native.Fail("nn: %q: %w", name, err)
	}
}

// Buffers is [Parameters] for the tensors that are tagged as buffers, non-persistent ones included.
func Buffers(model any) []torch.NamedTensor {
	return survey(model).distinct(bufferRole, nonPersistentRole)
}

// Modules yields the model under the name "", and then each of its parts once: whatever has a
// Forward method, tensors or a [Mode]. Structs come as pointers.
func Modules(model any) iter.Seq2[string, any] {
	modules := survey(model).modules
	return func(yield func(string, any) bool) {
		seen := map[any]bool{}
		for _, m := range modules {
			if seen[m.identity()] {
				continue
			}
			seen[m.identity()] = true
			if !yield(m.name, m.module) {
				return
			}
		}
	}
}
