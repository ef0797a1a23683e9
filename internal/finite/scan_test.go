package finite_test

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/finite"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/weights"
)

func requireKinds(t *testing.T, want map[string]finite.Kinds, tensors map[string]*torch.Tensor) {
	t.Helper()
	require.Equal(t, want, finite.Scan(tensors))
	var file bytes.Buffer
	require.NoError(t, weights.Write(t.Context(), &file, tensors))
	stored, err := finite.ScanFile(io.NewSectionReader(bytes.NewReader(file.Bytes()), 0, int64(file.Len())))
	require.NoError(t, err)
	require.Equal(t, want, stored)
}

func TestEveryBitPatternOfTheSmallTypesIsJudgedAsByPyTorch(t *testing.T) {
	for _, dtype := range []torch.DType{torch.Float8E5M2, torch.Float8E4M3FN, torch.Float8E5M2FNUZ, torch.Float8E4M3FNUZ, torch.Float8E8M0FNU} {
		all := torch.Arange(256).To(torch.Uint8).ViewDType(dtype)
		var wantEach []finite.Kinds
		oracle.Run(t, "x = torch.arange(256).byte().view(getattr(torch, name)).double()", oracle.Vars{"name": dtype.String()}).
			Decode("(x.isnan() * 1 + x.isposinf() * 2 + x.isneginf() * 4).tolist()", &wantEach)
		want, tensors := map[string]finite.Kinds{}, map[string]*torch.Tensor{}
		for i, kinds := range wantEach {
			want[fmt.Sprint(dtype, i)], tensors[fmt.Sprint(dtype, i)] = kinds, all.Narrow(0, i, 1)
		}
		requireKinds(t, want, tensors)
	}
}

func TestOneElementAmongManyIsFound(t *testing.T) {
	largest := map[torch.DType]float64{
		torch.Float16: 65504, torch.BFloat16: 3.38e38, torch.Float32: math.MaxFloat32, torch.Float64: math.MaxFloat64, torch.Complex64: math.MaxFloat32,
	}
	for dtype, large := range largest {
		want, tensors := map[string]finite.Kinds{"empty": 0, "count": 0}, map[string]*torch.Tensor{"empty": torch.Empty([]int{0}, dtype), "count": torch.Arange(3)}
		for kinds, last := range map[finite.Kinds][]float64{
			0: {large, -large}, finite.NaN: {math.Inf(1), math.NaN()}, finite.PlusInf: {0, math.Inf(1)},
			finite.MinusInf: {math.Inf(-1), 1}, finite.PlusInf | finite.MinusInf: {math.Inf(1), math.Inf(-1)},
		} {
			name := "has " + kinds.String()
			want[name] = kinds
			tensors[name] = torch.Cat([]*torch.Tensor{torch.Ones([]int{600_001}, torch.Float64), torch.FromSlice(last)}, 0).To(dtype)
		}
		requireKinds(t, want, tensors)
	}
}

func TestTensorsThatNoFileHoldsAreScannedToo(t *testing.T) {
	sparse := torch.Call("to_sparse", torch.FromSlice([]float32{0, float32(math.NaN())}))[0].(*torch.Tensor)
	before := torch.LiveBytes()
	require.Equal(t, map[string]finite.Kinds{"sparse": finite.NaN, "tied": finite.NaN, "meta": 0},
		finite.Scan(map[string]*torch.Tensor{"sparse": sparse, "tied": sparse, "meta": torch.Empty([]int{2}, torch.Meta)}))
	require.LessOrEqual(t, torch.LiveBytes(), before)
}
