// Package float8 multiplies in 8 bits in a model's Linear layers. It serves amp.ConvertToFloat8, whose
// conversion is part of the model, and Prepare, whose conversion belongs to the run.
package float8

import (
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Convert wraps each Linear layer of a model, and reports whether there was one. cloned is as in
// nn.WithCloned.
func Convert(model any, cloned bool) (found bool) {
	for _, module := range nn.Modules(model) {
		if layer, ok := module.(*nn.Linear); ok {
			nn.Wrap(layer, "", wrapper{layer}, nn.WithInnermost(true), nn.WithCloned(cloned))
			found = true
		}
	}
	return found
}

var (
	enterAutocast   = native.NewFunc("autocast.enter")
	currentAutocast = native.NewFunc("autocast.current")
	minAndMax       = native.NewOp("aten::aminmax")
	scaledMM        = native.NewOp("aten::_scaled_mm")
)

// wrapper exports its layer so that nn.Clone points a copy at the copied layer.
type wrapper struct{ Layer *nn.Linear }

func (wrapper) String() string { return "fp8" }

func (w wrapper) Wrap(x *torch.Tensor, next nn.Func) *torch.Tensor {
	enabled := currentAutocast.Call(x.Device())[0] == native.DType(e4m3.dtype)
	// The layer itself has the right error for shapes that do not fit.
	if !enabled || x.Dim() == 0 || x.Numel() == 0 || x.Size(-1) != w.Layer.Weight.Size(1) {
		return next(x)
	}
	return Linear(x, w.Layer.Weight, w.Layer.Bias)
}

// tile is what CUDA's kernel needs its sizes to be multiples of. Every device gets operands padded
// and laid out for that kernel, so there is one path.
const tile = 16

// Linear returns x·weightᵀ + bias in bfloat16. It leaves its temporaries to the caller's scope.
func Linear(x, weight, bias *torch.Tensor) *torch.Tensor {
	shape := x.Shape()
	rows := x.Reshape(-1, shape[len(shape)-1])
	out := weight.Size(0)
	shape[len(shape)-1] = out
	y := product.Apply(padded(rows), padded(weight))[0].Narrow(0, 0, rows.Size(0)).Narrow(1, 0, out)
	if bias != nil {
		y = y.Add(bias.To(torch.BFloat16))
	} else {
		y = y.Clone(torch.ContiguousFormat) // a custom function's output may not be changed through a view
	}
	return y.Reshape(shape...)
}

func padded(matrix *torch.Tensor) *torch.Tensor {
	lack := func(dim int) int { return (tile - matrix.Size(dim)%tile) % tile }
	rows, columns := lack(0), lack(1)
	if rows == 0 && columns == 0 {
		return matrix
	}
	return matrix.Pad([]int{0, columns, 0, rows})
}

// product is x·weightᵀ. Inputs take the format with more digits, and gradients the one with
// more range. Only the 8-bit copies are kept for the backward pass.
var product = torch.Function{
	Forward: func(ctx *torch.FunctionContext, inputs []*torch.Tensor) []*torch.Tensor {
		x, weight := e4m3.quantize(inputs[0]), e4m3.quantize(inputs[1])
		ctx.Save(x.values, x.unit, weight.values, weight.unit)
		return []*torch.Tensor{x.times(weight.transposed(), torch.BFloat16)}
	},
	Backward: func(ctx *torch.FunctionContext, grads []*torch.Tensor) []*torch.Tensor {
		if torch.IsGradEnabled() {
			native.Fail("an fp8 Linear layer has no second derivative: run this forward pass under Autocast with BFloat16")
		}
		saved := ctx.Saved()
		x, weight, grad := quantized{saved[0], saved[1]}, quantized{saved[2], saved[3]}, e5m2.quantize(grads[0])
		results := make([]*torch.Tensor, 2)
		if ctx.NeedsInputGrad(0) {
			results[0] = grad.times(weight, torch.BFloat16)
		}
		if ctx.NeedsInputGrad(1) {
			results[1] = grad.transposed().times(x, torch.Float32)
		}
		return results
	},
}

type format struct {
	dtype   torch.DType
	largest float64
}

var (
	e4m3 = format{torch.Float8E4M3FN, 448}
	e5m2 = format{torch.Float8E5M2, 57344}
)

// quantized is a matrix of 8-bit values, and the float32 that a value of 1 stands for.
type quantized struct{ values, unit *torch.Tensor }

// quantize scales a matrix so that its largest magnitude is the format's. An infinity or a NaN makes
// the unit one too, so the product shows it.
func (f format) quantize(matrix *torch.Tensor) quantized {
	const smallestPeak = 1e-30 // keeps a matrix of zeros from giving 0/0
	extremes := minAndMax.Call(matrix)
	least, most := (*torch.Tensor)(extremes.Tensor(0)), (*torch.Tensor)(extremes.Tensor(1))
	unit := least.Neg().Maximum(most).To(torch.Float32).Clamp(smallestPeak, nil).DivScalar(f.largest)
	// With dimensions, the divisor widens the matrix to float32 in the same pass.
	scaled := matrix.Div(unit.View(1, 1))
	// Rounding may pass the largest value, which some versions of libtorch turn into NaN.
	return quantized{scaled.ClampInPlace(-f.largest, f.largest).To(f.dtype), unit}
}

func (q quantized) transposed() quantized { return quantized{q.values.T(), q.unit} }

// times passes q by rows and other by columns, the only layout that CUDA's kernel takes.
func (q quantized) times(other quantized, dtype torch.DType) *torch.Tensor {
	left, right := q.values.Contiguous(), other.values.T().Contiguous().T()
	var result *torch.Tensor
	multiply := func() {
		result = (*torch.Tensor)(scaledMM.Call(left, right, q.unit, other.unit, torch.Arg("out_dtype", dtype)).Tensor(0))
	}
	// The CPU kernel widens its operands and calls matmul, which autocast would round to bf16.
	native.Guarded(enterAutocast, multiply, left.Device(), torch.Float32)
	return result
}
