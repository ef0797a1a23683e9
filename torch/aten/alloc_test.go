//go:build !race

// The race detector's sync.Pool drops items on purpose, so allocations cannot be counted under it.
// That is why this test is not with those of torch, which run under it.

package aten_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
)

func TestAnOperatorInAScopeAllocatesOnce(t *testing.T) {
	x, factor := torch.Ones([]int{4}), 0.0
	torch.Scope(func() {
		require.LessOrEqual(t, testing.AllocsPerRun(1000, func() { x.Add(x) }), 1.0)
		require.LessOrEqual(t, testing.AllocsPerRun(1000, func() { aten.Mish(x) }), 1.0)
		require.LessOrEqual(t, testing.AllocsPerRun(1000, func() { factor++; x.MulScalar(factor) }), 1.0)
	})
}
