package comm_test

import (
	"context"
	"runtime"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/comm"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

// collectives has one call for each way in which a header is made or travels.
var collectives = []func(context.Context, *dist.Group) error{
	func(ctx context.Context, g *dist.Group) error { return g.Barrier(ctx) },
	func(ctx context.Context, g *dist.Group) error { return g.AllReduceFloats(ctx, []float64{1}, dist.Max) },
	func(ctx context.Context, g *dist.Group) error {
		_, err := g.AllReduceAsync(ctx, torch.Ones([]int{3}), dist.Sum).Wait(ctx)
		return err
	},
	func(ctx context.Context, g *dist.Group) error {
		_, err := dist.AllGatherValues(ctx, g, 1)
		return err
	},
	func(ctx context.Context, g *dist.Group) error {
		if g.Rank() == 0 {
			return g.Send(ctx, torch.Ones([]int{3}), 1)
		}
		return g.Recv(ctx, torch.Ones([]int{3}), 0)
	},
}

// callFor makes a call in a new group of two ranks, each for its own purpose.
func callFor(t *testing.T, world *dist.Group, call func(context.Context, *dist.Group) error, purposes ...string) error {
	g, err := world.Subgroup(t.Context(), []int{0, 1})
	require.NoError(t, err)
	defer g.Close()
	require.NoError(t, world.Barrier(t.Context())) // or one rank could break the group while the other forms it
	err = call(t.Context(), (*dist.Group)((*comm.Group)(g).For(purposes[g.Rank()])))
	require.NoError(t, world.Barrier(t.Context()))
	return err
}

func TestCallsForDifferentPurposesAreAnError(t *testing.T) {
	for _, backend := range []string{"auto", "gloo"} {
		ranks.Run(t, 2, func(t *testing.T) {
			world := ranks.Group(t)
			for _, call := range collectives {
				require.NoError(t, callFor(t, world, call, "Tick", "Tick"))
				err := callFor(t, world, call, "Tick", "a checkpoint")
				require.ErrorIs(t, err, dist.ErrMismatch)
				assert.Regexp(t, `rank 0 called \w+\(.*\) for Tick but rank 1 called \w+\(.*\) for a checkpoint$`, err.Error())
			}
			assert.ErrorContains(t, callFor(t, world, collectives[0], "", "Tick"),
				"rank 0 called Barrier() for the program's own use but rank 1 called Barrier() for Tick")

			full := strings.Repeat("x", 63)
			assert.ErrorContains(t, callFor(t, world, collectives[0], full+"1", full+"2"), full+"1 but rank 1 called Barrier() for "+full+"2")
			for _, long := range []string{strings.Repeat("é", 40), "x" + strings.Repeat("é", 40)} {
				require.NoError(t, callFor(t, world, collectives[0], long, long))
				err := callFor(t, world, collectives[0], long+".1", long+".2")
				require.ErrorIs(t, err, dist.ErrMismatch, "the purposes differ only past what a header holds")
				assert.True(t, utf8.ValidString(err.Error()), err)
			}
		}, ranks.Env("GALLOP_BACKEND="+backend))
	}
}

func TestPurposesDoNotTravelUnderPyTorchsProtocol(t *testing.T) {
	ranks.Run(t, 2, func(t *testing.T) {
		world := ranks.Group(t)
		for _, call := range collectives {
			assert.NoError(t, callFor(t, world, call, "Tick", "a checkpoint"))
		}
	}, ranks.Env("GALLOP_PROTOCOL=pytorch"))
}

func TestAGroupForAPurposeKeepsItsOriginOpen(t *testing.T) {
	g, err := dist.Init(t.Context(), dist.Config{})
	require.NoError(t, err)
	kept := (*dist.Group)((*comm.Group)(g).For("a checkpoint"))
	defer kept.Close()
	for range 5 {
		runtime.GC()
		time.Sleep(10 * time.Millisecond) // cleanups run on another goroutine
		require.NoError(t, kept.Barrier(t.Context()))
	}
}
