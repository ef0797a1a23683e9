package gallop_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

func TestEvaluationCountsEachSampleOnce(t *testing.T) {
	for _, c := range []struct {
		ranks, samples int
		mean           float64
	}{{2, 9, 4}, {3, 1, 0}} {
		onRanks(t, c.ranks, gallop.Config{}, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
			values := torch.Arange(c.samples, torch.Float32)
			var mine *torch.Tensor
			sum, count := 0.0, 0
			for batch, err := range gallop.PrepareLoader(acc, data.FromTensors(values), data.Config{BatchSize: 5, Unpadded: true}).Batches(ctx) {
				require.NoError(t, err)
				mine, sum, count = batch, batch.Sum().Item(), batch.Numel()
			}
			require.ElementsMatch(t, torch.ToSlice[int](values), torch.ToSlice[int](must(acc.AllGather(ctx, mine))(t)))
			require.Equal(t, c.mean, must(acc.Mean(ctx, sum, count))(t))
		})
	}
}

func TestWorkAmongRanks(t *testing.T) {
	dir := ranks.Dir(t)
	onRanks(t, 3, gallop.Config{}, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
		rank := acc.Rank()
		require.Equal(t, []any{ranks.Rank(), rank, 3, 3, rank == 0}, []any{rank, acc.LocalRank(), acc.WorldSize(), acc.LocalSize(), acc.IsMain()})
		x := torch.FromScalar(float32(rank))
		require.Equal(t, []int{0, 1, 2}, torch.ToSlice[int](must(acc.AllGather(ctx, x))(t)))
		require.Nil(t, must(acc.AllGather(ctx, nil))(t))
		_, err := acc.AllGather(ctx, torch.Zeros([]int{1, 2 + rank/2}))
		require.ErrorContains(t, err, "float32[2] on rank 0, but float32[3] on rank 2")
		require.NoError(t, acc.AllReduce(ctx, x))
		require.Equal(t, 1.0, x.Item())

		require.Equal(t, []string{"abc", "de", "fg"}[rank], string(gallop.Share(acc, []byte("abcdefg"))))
		require.Equal(t, []string{"a", "", ""}[rank], string(gallop.Share(acc, []byte("a"))))
		require.Equal(t, []int{7, 0, 0}[rank], must(gallop.OnMain(acc, func() (int, error) { return 7, nil }))(t))

		cache := filepath.Join(dir, must(dist.BroadcastValue(ctx, acc.Group(), filepath.Base(t.TempDir()), 0))(t))
		require.NoError(t, acc.MainFirst(ctx, func() error {
			if acc.IsMain() {
				return os.WriteFile(cache, nil, 0o644)
			}
			_, err := os.Stat(cache)
			return err
		}))
		called := false
		require.ErrorContains(t, acc.MainFirst(ctx, func() error { called = true; return errors.New("no network") }), "no network")
		require.Equal(t, acc.IsMain(), called)
	})
}

func TestRanksStartAlikeAndDropDifferently(t *testing.T) {
	for _, same := range []bool{false, true} {
		onRanks(t, 2, gallop.Config{SameRandomness: same}, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
			agree := func(x *torch.Tensor) bool {
				all := must(acc.Group().AllGather(ctx, x))(t)
				return all[0].Equal(all[1])
			}
			model := nn.NewLinear(4, 4)
			require.True(t, agree(model.Weight))
			require.NoError(t, acc.PrepareModel(ctx, model))
			require.Equal(t, same, agree(nn.Drop(torch.Ones([]int{64}), 0.5, true)))
		})
	}
}

func TestSyncState(t *testing.T) {
	onRanks(t, 2, gallop.Config{}, func(t *testing.T, ctx context.Context, acc *gallop.Accelerator) {
		model := newLine(2)
		opt := optim.NewSGD(nn.Parameters(model), 1, optim.Momentum(0.5))
		require.NoError(t, acc.Prepare(ctx, model, opt))
		step(ctx, t, acc, opt, [][]float32{{2, 4}}, model.loss)
		require.NoError(t, acc.ChangeModel(ctx, model, func() { model.W.FillScalarInPlace(10 + acc.Rank()) }))
		if momentum := must(opt.State())(t).Tensors["w.momentum_buffer"]; momentum.Numel() == 2 && !acc.IsMain() { // a copy, not a shard
			momentum.ZeroInPlace()
		}
		require.NoError(t, acc.SyncState(ctx, model, opt))
		step(ctx, t, acc, opt, [][]float32{{0, 0}}, model.loss)
		require.Equal(t, []float64{9, 8}, model.weights())
	})
}

func TestUnevenRowsTravelWithChecksOff(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		run(t, gallop.Config{Dist: dist.Config{Backend: dist.Gloo, NoChecks: true}}, func(ctx context.Context, acc *gallop.Accelerator) {
			mine := &struct{ Rows *torch.Tensor }{torch.Arange(1+100*acc.Rank(), torch.Float32)}
			require.Equal(t, 102, must(acc.AllGather(ctx, mine.Rows))(t).Numel())

			ckpt := acc.Checkpoints(dir, checkpoint.State{"mine": checkpoint.PerRank(mine)})
			require.NoError(t, ckpt.Save(ctx))
			mine.Rows.ZeroInPlace()
			must(ckpt.Resume(ctx))(t)
			require.Equal(t, float64(5050*acc.Rank()), mine.Rows.Sum().Item())
			require.NoError(t, acc.Barrier(ctx))
		})
		_, err := gallop.New(t.Context(), gallop.Config{Device: new(torch.CPU), Dist: dist.Config{Backend: dist.Gloo, NoChecks: true}})
		require.ErrorContains(t, err, "another MASTER_PORT")
	})
}

func TestAUsersCallIsNotTakenForTick(t *testing.T) {
	dir := ranks.Dir(t)
	ranks.Run(t, 2, func(t *testing.T) {
		ctx := t.Context()
		acc := must(gallop.New(ctx, gallop.Config{}))(t)
		defer acc.Close()
		// Users' calls match each other, whichever way they are made.
		if acc.IsMain() {
			must(acc.Sum(ctx, 1))(t)
		} else {
			require.NoError(t, acc.Group().AllReduceFloats(ctx, []float64{1}, dist.Sum))
		}

		checkpoints := acc.Checkpoints(dir, nil)
		require.NoError(t, checkpoints.Tick(ctx))
		var err error
		if acc.IsMain() {
			err = checkpoints.Tick(ctx)
		} else {
			err = acc.Group().AllReduceFloats(ctx, []float64{0.5, 0.5}, dist.Max)
		}
		require.ErrorIs(t, err, dist.ErrMismatch)
		require.ErrorContains(t, err, "(float64[2], max) for Tick but rank 1 called AllReduceFloats(float64[2], max) for the program's own use")
	})
}
