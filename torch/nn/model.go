package nn

import (
	"iter"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// NewParameter returns a trainable tensor that shares value's elements and belongs to no scope.
func NewParameter(value *torch.Tensor) *torch.Tensor {
	return torch.Tidy(func() *torch.Tensor { return value.Detach().SetRequiresGrad(true).Keep() })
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
		for _, m := range modules {
			if !yield(m.name, m.module) {
				return
			}
		}
	}
}

// Mode tells a struct that embeds it whether it is training, which it is until [Eval].
type Mode struct{ evaluating bool }

// Training reports whether the module is in training mode.
func (m *Mode) Training() bool { return !m.evaluating }

// Train puts a model, or any part of one, in training mode.
func Train(model any) { setMode(model, false) }

// Eval puts a model, or any part of one, in evaluation mode: dropout is off, and batch norm uses
// its running statistics. It does not turn gradients off, which torch.NoGrad does.
func Eval(model any) { setMode(model, true) }

func setMode(model any, evaluating bool) {
	for _, mode := range survey(model).modes {
		mode.evaluating = evaluating
	}
}

// To moves a model's parameters, gradients and buffers to a torch.Device, torch.DType or
// torch.MemoryFormat, or several of these. It works in place, so handles and ties stay valid, but
// an optimizer's state does not follow. A dtype leaves integer and bool tensors alone, and a memory
// format those of another number of dimensions.
func To(model any, targets ...torch.Option) {
	for _, target := range targets {
		switch target := target.(type) {
		case torch.Device, torch.MemoryFormat:
		case torch.DType:
			if !isDifferentiable(target) {
				native.Fail("To: a model's dtype must be floating-point or complex, not %s", target)
			}
		default:
			native.Fail("To: takes a torch.Device, DType or MemoryFormat, not a %T", target)
		}
	}
	tensors := survey(model).distinct(parameterRole, bufferRole, nonPersistentRole)
	torch.NoGrad(func() {
		for _, t := range tensors {
			about(t.Name, func() { torch.Scope(func() { move(t.Tensor, targets) }) })
		}
	})
}

func move(t *torch.Tensor, targets []torch.Option) {
	var options []torch.Option
	for _, target := range targets {
		_, isDType := target.(torch.DType)
		skip := isDType && !isDifferentiable(t.DType()) ||
			target == torch.ChannelsLast && t.Dim() != 4 || target == torch.ChannelsLast3D && t.Dim() != 5
		if !skip {
			options = append(options, target)
		}
	}
	moved, grad := t.To(options...), t.Grad()
	if grad != nil {
		grad = grad.To(options...)
	}
	t.SetData(moved)
	t.SetGrad(grad)
}

func isDifferentiable(dtype torch.DType) bool { return dtype.IsFloatingPoint() || dtype.IsComplex() }
