package remote_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/testing/s3"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/dist"
)

func TestSlowCheckpointsOutliveAServerThatGoesAwayMidUpload(t *testing.T) {
	ctx, server := t.Context(), s3.Start(t)
	group, err := dist.Init(ctx, dist.Config{})
	require.NoError(t, err)
	defer group.Close()
	store, err := checkpoint.Open(ctx, group, server.URL("run"), checkpoint.Keep(1), checkpoint.InBackground())
	require.NoError(t, err)
	defer store.Close()
	_, err = checkpoint.Open(ctx, group, server.URL("run"))
	require.ErrorIs(t, err, checkpoint.ErrInUse)

	small := &struct{ W *torch.Tensor }{torch.Ones([]int{4})}
	require.NoError(t, store.Save(ctx, 1, checkpoint.State{"model": small}, math.NaN()))
	require.NoError(t, store.Save(ctx, 2, checkpoint.State{"model": &struct{ W *torch.Tensor }{torch.Ones([]int{100 << 20})}}, math.NaN()))
	for server.UnfinishedUploads() == 0 {
		require.False(t, store.Due(2), "the save failed too early")
		reports, err := checkpoint.Verify(ctx, server.URL("run"))
		require.NoError(t, err)
		require.Equal(t, 1, reports[0].Step, "the save ended too early")
	}
	server.Stop()
	require.ErrorContains(t, store.Wait(ctx), "step-00000002/model.safetensors")

	server.Restart()
	small.W.ZeroInPlace()
	info, err := store.Resume(ctx, checkpoint.State{"model": small})
	require.NoError(t, err)
	require.Equal(t, []any{1, 4.0}, []any{info.Step, small.W.Sum().Item()})
	require.NoError(t, store.Save(ctx, 2, checkpoint.State{"model": small}, math.NaN()))
	require.NoError(t, store.Wait(ctx))
	reports, err := checkpoint.Verify(ctx, server.URL("run"))
	require.NoError(t, err)
	require.Len(t, reports, 1)
	require.NoError(t, reports[0].Err)
	require.Equal(t, 2, reports[0].Step)
}
