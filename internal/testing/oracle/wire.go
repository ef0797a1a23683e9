package oracle

import (
	"reflect"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

type wireTensor struct {
	DType        string `json:"$tensor"`
	Shape        []int  `json:"shape"`
	Data         []byte `json:"data"`
	RequiresGrad bool   `json:"requires_grad"`
}

func (w *wireTensor) tensor(t testing.TB) *torch.Tensor {
	t.Helper()
	if w == nil {
		return nil
	}
	dtype, err := torch.ParseDType(w.DType)
	require.NoError(t, err, "the expression is not a tensor")
	x := torch.Empty(w.Shape, dtype)
	native.WithBytes((*native.Tensor)(x), func(data []byte) { copy(data, w.Data) })
	return x
}

// bytesOf returns a tensor's elements in row-major order.
func bytesOf(x *torch.Tensor) []byte {
	data := []byte{}
	torch.Scope(func() {
		x = x.Detach()
		if x.Layout() != torch.Strided {
			x = x.ToDense()
		}
		dense := torch.Empty(x.Shape(), x.DType()).CopyInPlace(x)
		native.WithBytes((*native.Tensor)(dense), func(memory []byte) { data = append(data, memory...) })
	})
	return data
}

// encode tags the values that JSON would lose or confuse.
func encode(v any) any {
	switch v := v.(type) {
	case *torch.Tensor:
		if v == nil {
			return nil
		}
		return wireTensor{v.DType().String(), v.Shape(), bytesOf(v), v.RequiresGrad()}
	case torch.DType:
		return map[string]any{"$dtype": v.String()}
	case []byte:
		return map[string]any{"$bytes": slices.Concat([]byte{}, v)}
	}
	switch value := reflect.ValueOf(v); value.Kind() {
	case reflect.Float32, reflect.Float64:
		return map[string]any{"$float": strconv.FormatFloat(value.Float(), 'g', -1, 64)}
	case reflect.Slice, reflect.Array:
		list := make([]any, value.Len())
		for i := range list {
			list[i] = encode(value.Index(i).Interface())
		}
		return list
	case reflect.Map:
		dict := map[string]any{}
		for key, item := range value.Seq2() {
			dict[key.String()] = encode(item.Interface())
		}
		return dict
	default:
		return v
	}
}
