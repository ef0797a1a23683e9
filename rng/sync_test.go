package rng_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/rng"
)

func TestSync(t *testing.T) {
	for _, backend := range []string{"auto", "gloo"} {
		t.Run(backend, func(t *testing.T) {
			ranks.Run(t, 3, func(t *testing.T) {
				world := ranks.Group(t)
				rank := world.Rank()
				stateOf := func(rank int) rng.State {
					rng.Seed(uint64(100 + rank))
					draws(rng.Default())
					return rng.Capture()
				}

				want := stateOf(0)
				stateOf(rank)
				require.NoError(t, rng.Sync(t.Context(), world))
				require.True(t, want == rng.Capture(), "the whole group")

				pair, err := world.Subgroup(t.Context(), []int{1, 2})
				require.NoError(t, err)
				if rank > 0 {
					want = stateOf(1)
					stateOf(rank)
					require.NoError(t, rng.Sync(t.Context(), pair))
					require.True(t, want == rng.Capture(), "a subgroup follows its own first rank")
				}
				require.NoError(t, world.Barrier(t.Context()))
			}, ranks.Env("GALLOP_BACKEND="+backend))
		})
	}
	require.ErrorContains(t, rng.Sync(t.Context(), nil), "the group is nil")
}
