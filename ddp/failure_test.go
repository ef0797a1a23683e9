package ddp_test

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Each failure must reach every rank as an error, and leave a strategy that can be closed.
func TestFailedBackward(t *testing.T) {
	runScenarios(t, 2, both, []scenario{
		{"heads without the search", func(r *rank) {
			model := newHeads()
			r.start(ddp.Config{})
			r.prepare(model)
			window := model.window(0, r.Rank())
			require.NoError(r, r.strategy.Backward(r.Context(), window[0], false))
			err := r.tryBackward(window[1])
			require.ErrorContains(r, err, "d.weight, d.bias of model 1 (*ddp_test.heads) got no gradient")
			require.NotContains(r, err.Error(), "a.weight", "an earlier pass gave it one")
		}},
		{"one rank misses a head", func(r *rank) {
			model := newHeads()
			r.start(ddp.Config{BucketBytes: 64})
			r.prepare(model)
			layers := []nn.Layer{model.Trunk, model.A, model.B, model.D, model.C}[:4+r.Rank()]
			require.ErrorContains(r, r.tryBackward(lossOf(nn.NewSequential(layers...))), "c.weight, c.bias of model 1")
		}},
		{"ranks train different models", func(r *rank) {
			models := []*nn.Sequential{newMLP(), newMLP()}
			r.start(ddp.Config{})
			r.prepare(models[0])
			r.prepare(models[1])
			require.ErrorContains(r, r.tryBackward(lossOf(models[r.Rank()])), "rank 0 has gradients for model 1 (*nn.Sequential) but rank 1 has none")
		}},
		{"one rank's loss reaches no prepared model", func(r *rank) {
			models := []*nn.Sequential{newMLP(), newMLP()}
			r.start(ddp.Config{})
			r.prepare(models[0])
			require.ErrorContains(r, r.tryBackward(lossOf(models[r.Rank()])), "the loss does not depend on model 1")
		}},
		{"a static graph gains a head", func(r *rank) { changeStaticGraph(r, 3, "b.bias of model 1") }},
		{"a static graph loses a head", func(r *rank) { changeStaticGraph(r, 1, "a.weight, a.bias of model 1") }},
		{"nested passes without a static graph", func(r *rank) {
			model := nn.NewSequential(nn.NewLinear(4, 4), nn.NewLinear(4, 4))
			r.start(ddp.Config{})
			r.prepare(model)
			require.ErrorContains(r, r.tryBackward(lossOf(nn.NewSequential(model.Layers[0], nested(model.Layers[1])))), "set StaticGraph")
		}},
		{"a panic after some buckets have gone", func(r *rank) {
			err := interrupted(r, func() { panic("the disk is on fire") })
			require.ErrorContains(r, err, "the disk is on fire")
			require.Equal(r, r.Rank() == 0, errors.Is(err, dist.ErrRankLost))
			require.Error(r, r.tryBackward(nil), "the group stays failed")
		}},
		{"a call from inside the pass", func(r *rank) {
			var inner error
			require.NoError(r, interrupted(r, func() {
				inner = errors.Join(r.strategy.Backward(r.Context(), nil, true), r.strategy.Close())
			}))
			if r.Rank() == 1 {
				require.ErrorContains(r, inner, "another call is in progress")
			}
		}},
		{"a loss that is not a scalar", func(r *rank) {
			model := newMLP()
			r.start(ddp.Config{})
			r.prepare(model)
			require.ErrorContains(r, r.tryBackward([]*torch.Tensor{lossOf(model), model.Forward(batch())}[r.Rank()]), "scalar")
		}},
		{"a context that ends during the wait", func(r *rank) {
			model := newMLP()
			r.start(ddp.Config{})
			r.prepare(model)
			r.meet()
			if r.Rank() == 0 {
				ctx, cancel := context.WithTimeout(r.Context(), 100*time.Millisecond)
				defer cancel()
				require.ErrorIs(r, r.strategy.Backward(ctx, lossOf(model), true), context.DeadlineExceeded)
			}
		}},
		{"a context that has ended", func(r *rank) {
			model := newMLP()
			r.start(ddp.Config{})
			r.prepare(model)
			r.meet()
			ctx, cancel := context.WithCancel(r.Context())
			defer cancel()
			if r.Rank() == 1 {
				cancel()
			}
			require.ErrorIs(r, r.strategy.Backward(ctx, lossOf(model), true), []error{dist.ErrRankLost, context.Canceled}[r.Rank()])
		}},
		{"a closed group", func(r *rank) {
			model := newMLP()
			r.start(ddp.Config{})
			r.prepare(model)
			r.meet()
			r.Close()
			require.ErrorIs(r, r.tryBackward(lossOf(model)), dist.ErrClosed)
		}},
		{"a failed accumulation spares the group", func(r *rank) {
			model, alone := twins(newMLP)
			r.start(ddp.Config{})
			opt, aloneOpt := r.prepare(model), newAdamW(alone)
			require.ErrorContains(r, r.strategy.Backward(r.Context(), model.Forward(batch()), false), "scalar")
			r.backward(lossOf(model, 0, r.Rank()))
			r.step(opt)
			r.stepAlone(aloneOpt, r.lossesOf(alone, 0)...)
			r.matches(alone, aloneOpt, model, opt)
		}},
	})
}

// Only rank 1's graph changes.
func changeStaticGraph(r *rank, depth int, want string) {
	model := newHeads()
	r.start(ddp.Config{StaticGraph: true})
	opt := r.prepare(model)
	layers := []nn.Layer{model.Trunk, model.A, model.B}
	r.backward(lossOf(nn.NewSequential(layers[:2]...)))
	r.step(opt)
	err := r.tryBackward(lossOf(nn.NewSequential(layers[:[]int{2, depth}[r.Rank()]]...)))
	require.ErrorContains(r, err, "StaticGraph is set, but "+want)
}

// interrupted makes a pass in the middle of which rank 1 calls f.
func interrupted(r *rank, f func()) error {
	model := nn.NewSequential(newMLP(), newMLP())
	r.start(ddp.Config{BucketBytes: 16})
	r.prepare(model)
	middle := model.Layers[0].Forward(batch())
	if r.Rank() == 1 {
		middle.RegisterHook(func(*torch.Tensor) *torch.Tensor {
			f()
			return nil
		})
	}
	return r.tryBackward(model.Layers[1].Forward(middle).Sum())
}

func TestRankDiesInBackward(t *testing.T) {
	for i, backend := range backends {
		t.Run(backend.name, func(t *testing.T) {
			ranks.Run(t, 2, func(t *testing.T) {
				r := &rank{T: t, Group: ranks.Group(t), sharded: i == 0}
				err := interrupted(r, func() { os.Exit(3) })
				require.ErrorIs(t, err, dist.ErrRankLost)
				require.ErrorContains(t, err, "rank 1")
			}, backend.env, ranks.Dies(1))
		})
	}
}
