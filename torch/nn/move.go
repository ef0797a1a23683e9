package nn

import (
	"reflect"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
)

// To moves a model's parameters, gradients and buffers to a torch.Device, torch.DType or
// torch.MemoryFormat, or several of these. It works in place, so handles and ties stay valid, and
// an optimizer's state follows at its next step. A dtype leaves integer and bool tensors alone, and a
// memory format those of another number of dimensions.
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
	inv := survey(model)
	tensors := inv.distinct(parameterRole, bufferRole, nonPersistentRole)
	torch.NoGrad(func() {
		for _, t := range tensors {
			about(t.Name, func() { torch.Scope(func() { move(t.Tensor, targets) }) })
		}
	})
	for _, field := range inv.placeholders {
		old := field.Interface().(*torch.Tensor)
		field.Set(reflect.ValueOf(parametrizedOf(old).placeholder(old)))
	}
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
	if placement.StoreOf(t) != nil {
		if !sharesStorage.Call(t, moved).Bool(0) {
			native.Fail("it is sharded, so it cannot be moved or converted: do that before Prepare")
		}
		return
	}
	if grad != nil {
		grad = grad.To(options...)
	}
	t.SetData(moved)
	t.SetGrad(grad)
}

func isDifferentiable(dtype torch.DType) bool { return dtype.IsFloatingPoint() || dtype.IsComplex() }
