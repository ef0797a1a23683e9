package amp

import (
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/internal/hook"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// ConvertToFloat8 makes every [nn.Linear] in model multiply in 8 bits while it runs under
// [Autocast] with Float8. Elsewhere the layers compute as before. Their weights and state dict do
// not change, and converting twice does no harm. To keep one layer out of it, call that layer
// inside an Autocast with BFloat16.
//
// A model with no Linear layer is an error, since nothing in it would run in 8 bits.
func ConvertToFloat8(model any) error {
	converted := false
	err := torch.Try(func() {
		for _, module := range nn.Modules(model) {
			if layer, ok := module.(*nn.Linear); ok {
				hook.SetLinear(layer, float8Linear)
				converted = true
			}
		}
	})
	if err == nil && !converted {
		err = errors.New("it has no Linear layer, and no other kind runs in fp8: use bf16")
	}
	if err != nil {
		return fmt.Errorf("converting a %T to fp8: %w", model, err)
	}
	return nil
}

var (
	linear    = native.NewOp("aten::linear")
	minAndMax = native.NewOp("aten::aminmax")
	scaledMM  = native.NewOp("aten::_scaled_mm")
)

// tile is what CUDA's kernel needs its sizes to be multiples of. Every device gets operands padded
// and laid out for that kernel, so there is one path.
const tile = 16

func float8Linear(x, weight, bias *torch.Tensor) *torch.Tensor {
	// Ordinary linear also has the right error for shapes that do not fit.
	if !inFloat8(x.Device()) || x.Dim() == 0 || x.Numel() == 0 || x.Size(-1) != weight.Size(1) {
		return (*torch.Tensor)(linear.Call(x, weight, bias).Tensor(0))
	}
	return torch.Tidy(func() *torch.Tensor {
		shape := x.Shape()
		rows := x.Reshape(-1, shape[len(shape)-1])
		out := weight.Size(0)
		shape[len(shape)-1] = out
		y := float8Product.Apply(padded(rows), padded(weight))[0].Narrow(0, 0, rows.Size(0)).Narrow(1, 0, out)
		if bias != nil {
			y = y.Add(bias.To(torch.BFloat16))
		} else {
			y = y.Clone(torch.ContiguousFormat) // a custom function's output may not be changed through a view
		}
		return y.Reshape(shape...)
	})
}

func padded(matrix *torch.Tensor) *torch.Tensor {
	lack := func(dim int) int { return (tile - matrix.Size(dim)%tile) % tile }
	rows, columns := lack(0), lack(1)
	if rows == 0 && columns == 0 {
		return matrix
	}
	return matrix.Pad([]int{0, columns, 0, rows})
}

// float8Product is x·weightᵀ. Inputs take the format with more digits, and gradients the one with
// more range. Only the 8-bit copies are kept for the backward pass.
var float8Product = torch.Function{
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
	var product *torch.Tensor
	// The CPU kernel widens its operands and calls matmul, which autocast would round to bf16.
	Autocast(left.Device(), Float32, func() {
		product = (*torch.Tensor)(scaledMM.Call(left, right, q.unit, other.unit, torch.Arg("out_dtype", dtype)).Tensor(0))
	})
	return product
}
