package oracle

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
)

// Equal fails the test unless the tensors have the same dtype, shape and bits, or are both nil.
func Equal(t testing.TB, want, got *torch.Tensor, msgAndArgs ...any) {
	t.Helper()
	if sameKind(t, want, got, msgAndArgs) && !bytes.Equal(bytesOf(want), bytesOf(got)) {
		require.Fail(t, "the bits differ: "+difference(want, got), msgAndArgs...)
	}
}

// Close is [Equal] but allows each element an error of tolerance × (1 + its wanted magnitude).
func Close(t testing.TB, want, got *torch.Tensor, tolerance float64, msgAndArgs ...any) {
	t.Helper()
	if sameKind(t, want, got, msgAndArgs) && !torch.Tidy(func() bool {
		return widen(got).AllClose(widen(want), torch.Arg("rtol", tolerance), torch.Arg("atol", tolerance), torch.Arg("equal_nan", true))
	}) {
		require.Fail(t, fmt.Sprintf("not within %g: %s", tolerance, difference(want, got)), msgAndArgs...)
	}
}

// EqualDicts is [Equal] for two state dicts.
func EqualDicts(t testing.TB, want, got map[string]*torch.Tensor) {
	t.Helper()
	for _, key := range sameKeys(t, want, got) {
		Equal(t, want[key], got[key], key)
	}
}

// CloseDicts is [Close] for two state dicts.
func CloseDicts(t testing.TB, want, got map[string]*torch.Tensor, tolerance float64) {
	t.Helper()
	for _, key := range sameKeys(t, want, got) {
		Close(t, want[key], got[key], tolerance, key)
	}
}

func sameKeys(t testing.TB, want, got map[string]*torch.Tensor) []string {
	t.Helper()
	keys := slices.Sorted(maps.Keys(want))
	require.Equal(t, keys, slices.Sorted(maps.Keys(got)), "keys")
	return keys
}

// sameKind checks dtype and shape, and reports whether there are elements to compare.
func sameKind(t testing.TB, want, got *torch.Tensor, msgAndArgs []any) bool {
	t.Helper()
	kind := func(x *torch.Tensor) string {
		if x == nil {
			return "nil"
		}
		return fmt.Sprint(x.DType(), x.Shape())
	}
	require.Equal(t, kind(want), kind(got), msgAndArgs...)
	return want != nil
}

func widen(x *torch.Tensor) *torch.Tensor {
	if x.DType().IsComplex() {
		return x.Detach().ToDense().To(torch.CPU, torch.Complex128)
	}
	return x.Detach().ToDense().To(torch.CPU, torch.Float64)
}

func difference(want, got *torch.Tensor) string {
	return torch.Tidy(func() string {
		want, got := widen(want).Reshape(-1), widen(got).Reshape(-1)
		worst := int(want.Sub(got).Abs().ArgMax().Item())
		return fmt.Sprintf("%v of %d elements differ; the worst is element %d, which is %v and should be %v",
			want.Ne(got).Sum().Item(), want.Numel(), worst, got.Select(0, worst).Item(), want.Select(0, worst).Item())
	})
}
