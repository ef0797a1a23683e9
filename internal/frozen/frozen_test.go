package frozen_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/frozen"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
)

// The formula is part of the checkpoints' format, so it is written out again here.
func TestTheDigestIsAWeightedSumOfBFloat16Bits(t *testing.T) {
	ranks.Run(t, 2, func(t *testing.T) {
		const rows, columns, modulus = 2100, 1000, 1<<31 - 1 // more than one slab
		torch.ManualSeed(1)
		x := torch.Randn([]int{rows, columns})
		weight := func(dim, index int) int64 { return 1 + int64(rand.NewPCG(uint64(index), uint64(dim)).Uint64()>>44) }
		var want int64
		for i, bits := range torch.ToSlice[int16](x.To(torch.BFloat16).ViewDType(torch.Int16)) {
			want = (want + int64(bits)*weight(0, i/columns)*weight(1, i%columns)%modulus + modulus) % modulus
		}
		digests, err := frozen.Digest(t.Context(), ranks.Group(t), []torch.NamedTensor{
			{Name: "matrix", Tensor: x}, {Name: "count", Tensor: torch.FromScalar(3)}, {Name: "empty", Tensor: torch.Zeros([]int{0, 2})},
		})
		require.NoError(t, err)
		state, err := digests.State()
		require.NoError(t, err)
		assert.JSONEq(t, fmt.Sprintf(`{"digests": {"matrix": "[2100 1000] %08x", "count": "[] %08x", "empty": "[0 2] 00000000"}}`, want, 3*weight(0, 0)), string(state.Values))
	})
}
