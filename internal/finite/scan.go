package finite

import (
	"math"
	"strings"

	"github.com/gallop-ml/gallop/internal/deferred"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
)

// Kinds is a set of the values that are not finite. NaN stands alone: it hides any infinity.
type Kinds uint8

// The kinds.
const (
	NaN Kinds = 1 << iota
	PlusInf
	MinusInf
)

func (k Kinds) String() string {
	var names []string
	for i, name := range []string{"NaN", "+Inf", "-Inf"} {
		if k&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	return strings.Join(names, " and ")
}

var (
	aminmax    = native.NewOp("aten::aminmax")
	viewAsReal = native.NewOp("aten::view_as_real")
	unconj     = native.NewOp("aten::resolve_conj")
	values     = native.NewOp("aten::_values")
)

// Scan returns what each tensor holds, which is nothing for one that is not of a floating type. It
// reads each tensor once, where it is, and waits once for each device.
func Scan(tensors map[string]*torch.Tensor) map[string]Kinds {
	byHandle := make(map[*torch.Tensor]Kinds, len(tensors))
	torch.Scope(func() {
		scanned, bounds := map[torch.Device][]*torch.Tensor{}, map[torch.Device][]*torch.Tensor{}
		for _, t := range tensors {
			if _, tied := byHandle[t]; tied {
				continue
			}
			byHandle[t] = 0
			if pair := torch.Tidy(func() *torch.Tensor { return extremes(t) }); pair != nil {
				device := pair.Device()
				scanned[device] = append(scanned[device], t)
				bounds[device] = append(bounds[device], pair)
			}
		}
		for device, pairs := range bounds {
			for i, bound := range torch.ToSlice[float32](torch.Cat(pairs, 0).To(torch.CPU)) {
				byHandle[scanned[device][i/2]] |= kindOf(float64(bound))
			}
		}
	})
	found := make(map[string]Kinds, len(tensors))
	for key, t := range tensors {
		found[key] = byHandle[t]
	}
	return found
}

// extremes returns two float32 numbers that are as finite as t's least and greatest, or nil.
func extremes(t *torch.Tensor) *torch.Tensor {
	t = placement.ShareOf(t).Local
	if t == nil || deferred.Is(t) { // looking must take neither other ranks nor memory
		return nil
	}
	dtype := t.DType()
	if !dtype.IsFloatingPoint() && !dtype.IsComplex() || dtype == torch.Float4E2M1FNX2 || t.Device() == torch.Meta {
		return nil
	}
	t = t.Detach()
	if layout := t.Layout(); layout == torch.SparseCOO {
		t = (*torch.Tensor)(values.Call(t).Tensor(0))
	} else if layout != torch.Strided {
		t = t.ToDense()
	}
	switch {
	case t.Numel() == 0:
		return nil
	case dtype.IsComplex():
		t = (*torch.Tensor)(viewAsReal.Call(unconj.Call(t).Tensor(0)).Tensor(0))
	case dtype.Size() == 1: // which has no reductions
		t = t.To(torch.BFloat16)
	}
	result := aminmax.Call(t)
	pair := torch.Stack([]*torch.Tensor{(*torch.Tensor)(result.Tensor(0)), (*torch.Tensor)(result.Tensor(1))}, 0)
	if pair.DType() == torch.Float64 {
		pair = pair.MulScalar(0x1p-1000) // so that no finite one overflows
	}
	return pair.To(torch.Float32)
}

func kindOf(x float64) Kinds {
	switch {
	case math.IsNaN(x):
		return NaN
	case math.IsInf(x, 1):
		return PlusInf
	case math.IsInf(x, -1):
		return MinusInf
	}
	return 0
}
