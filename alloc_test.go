//go:build !race

// The race detector empties pools at random, so this test of torch/dist lives where it is off.

package gallop_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

func TestACollectiveAllocatesNothingInGo(t *testing.T) {
	ranks.Run(t, 2, func(t *testing.T) {
		g, x, values := ranks.Group(t), torch.Zeros([]int{8}), make([]float64, 3)
		allocations := testing.AllocsPerRun(200, func() {
			if g.AllReduce(context.Background(), x, dist.Sum) != nil || g.AllReduceFloats(context.Background(), values, dist.Sum) != nil {
				t.Fail()
			}
		})
		assert.Zero(t, allocations)
	})
}
