package nn

import (
	"reflect"
	"strconv"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// A Parametrization computes a tensor from others, which are trained in its place. Its exported fields
// follow the rules of any struct, and are saved under PyTorch's keys. It may embed [Mode].
type Parametrization interface {
	// Compute returns the tensor. It runs at each use, in a scope.
	Compute(originals []*torch.Tensor) *torch.Tensor
}

// Inverter is a [Parametrization] that makes its originals from the tensor's present value, as PyTorch's
// right_inverse does. Without it, that value is the one original.
type Inverter interface {
	Invert(value *torch.Tensor) (originals []*torch.Tensor)
}

// Parametrize makes the tensor in a model's field a function of other tensors, which become parameters
// in its place:
//
//	nn.Parametrize(&layer.Weight, Symmetric{}) // parametrizations.weight.original
//
// The layer's code does not change: whenever an operator reads the field, it gets the function's result.
// That is computed at each use, so Clone it to use it often, as in a loop. The field cannot be written to.
// A second call on one field applies its function to the result of the first.
//
// Do this before making an optimizer or calling Prepare.
func Parametrize(field **torch.Tensor, p Parametrization) {
	if field == nil || *field == nil || p == nil {
		native.Fail("Parametrize: needs a field that has a tensor, and a Parametrization")
	}
	if known := parametrizedOf(*field); known != nil {
		next := &parametrized{Originals: known.Originals, Steps: append(known.Steps[:len(known.Steps):len(known.Steps)], p)}
		next.checkLike(*field)
		*field = next.placeholder(*field)
		return
	}
	if !isLocal(*field) {
		native.Fail("Parametrize: the tensor has been sharded or split: parametrise it before that")
	}
	next := &parametrized{Originals: []*torch.Tensor{*field}, Steps: []Parametrization{p}}
	if inverter, ok := p.(Inverter); ok {
		next.Originals = invert(inverter, *field)
	}
	next.checkLike(*field)
	*field = next.placeholder(*field)
}

// Unparametrize makes a parametrised field an ordinary parameter with its present value, as for export.
func Unparametrize(field **torch.Tensor) {
	if field == nil || parametrizedOf(*field) == nil {
		native.Fail("Unparametrize: the field is not parametrised")
	}
	trainable := parametrizedOf(*field).Originals[0].RequiresGrad()
	torch.NoGrad(func() {
		torch.Scope(func() { *field = NewParameter((*field).Clone()).SetRequiresGrad(trainable) })
	})
}

// parametrized is what stands behind a placeholder.
type parametrized struct {
	Originals []*torch.Tensor
	Steps     []Parametrization
}

var (
	parametrizations native.Table[*parametrized]
	newPlaceholder   = native.NewFunc("lazy.parametrize")
)

func parametrizedOf(t *torch.Tensor) *parametrized { return parametrizations.Get((*native.Tensor)(t)) }

func invert(inverter Inverter, value *torch.Tensor) (originals []*torch.Tensor) {
	torch.NoGrad(func() {
		torch.Scope(func() {
			for _, original := range inverter.Invert(value.Detach()) {
				originals = append(originals, NewParameter(original).SetRequiresGrad(value.RequiresGrad()))
			}
		})
	})
	if len(originals) == 0 {
		native.Fail("Parametrize: %T.Invert returned no tensor", inverter)
	}
	return originals
}

func (p *parametrized) compute() *torch.Tensor {
	inputs := p.Originals
	for _, step := range p.Steps {
		result := step.Compute(inputs)
		if result == nil {
			native.Fail("%T.Compute returned nil", step)
		}
		inputs = []*torch.Tensor{result}
	}
	return inputs[0]
}

func (p *parametrized) checkLike(t *torch.Tensor) {
	torch.NoGrad(func() {
		torch.Scope(func() {
			if result := p.compute(); !reflect.DeepEqual(result.Shape(), t.Shape()) || result.DType() != t.DType() {
				native.Fail("Parametrize: the tensor is %v%v, but %T computes %v%v", t.DType(), t.Shape(), p.Steps[len(p.Steps)-1], result.DType(), result.Shape())
			}
		})
	})
}

// placeholder returns a tensor that stands for the result. It has the shape of like, and follows the
// first original's device and, if that is floating-point, dtype.
func (p *parametrized) placeholder(like *torch.Tensor) *torch.Tensor {
	first, dtype := p.Originals[0], like.DType()
	if first.DType().IsFloatingPoint() && dtype.IsFloatingPoint() {
		dtype = first.DType()
	}
	compute := native.Callback(func(native.Values) []any { return []any{p.compute()} })
	t := (*torch.Tensor)(newPlaceholder.Call(like.Shape(), dtype, first.Device(), compute).Tensor(0)).Keep()
	parametrizations.Set((*native.Tensor)(t), p)
	return t
}

// nodes returns what a parametrised field holds, under PyTorch's keys.
func (p *parametrized) nodes(owner node, key string) (parts []node) {
	prefix := "parametrizations." + key + "."
	for i, original := range p.Originals {
		name := "original"
		if len(p.Originals) > 1 {
			name += strconv.Itoa(i)
		}
		parts = append(parts, owner.at(prefix+name, reflect.ValueOf(original)))
	}
	for i, step := range p.Steps {
		part := owner.at(prefix+strconv.Itoa(i), reflect.ValueOf(step))
		part.role = parameterRole
		parts = append(parts, part)
	}
	return parts
}
