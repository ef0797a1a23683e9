package nccl_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/nccl"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
)

func TestAskingForWhatIsMissingIsAnError(t *testing.T) {
	version, err := nccl.Version()
	assert.Equal(t, err == nil && cuda.DeviceCount() > 0, nccl.Available())
	want := "there is no cuda|no GPU was found"
	if err == nil {
		assert.Regexp(t, `^2\.\d+\.\d+$`, version)
		_, err = dist.Init(t.Context(), dist.Config{Backend: dist.NCCL})
		assert.ErrorContains(t, err, "the device is cpu")
	} else {
		want = "gallop setup --cuda"
		assert.ErrorContains(t, err, want)
	}
	for _, backend := range []dist.Backend{dist.Auto, dist.NCCL} {
		_, err = dist.Init(t.Context(), dist.Config{Backend: backend, Device: torch.CUDA(cuda.DeviceCount())})
		assert.Regexp(t, want, err, backend)
	}
}

func TestImpossibleOptionsAreRefused(t *testing.T) {
	for _, options := range []nccl.Config{{MinCTAs: -1}, {MaxCTAs: -1}, {MinCTAs: 8, MaxCTAs: 4}} {
		_, err := dist.Init(t.Context(), nccl.Configure(dist.Config{}, options))
		assert.ErrorContains(t, err, "MinCTAs", options)
	}
}

// The collectives themselves are in torch/dist's conformance suite.
func TestGPUOptionsAndAbort(t *testing.T) {
	gpu.Need(t, 1)
	ranks.Run(t, min(2, cuda.DeviceCount()), func(t *testing.T) {
		device := torch.CUDA(ranks.Rank())
		options := nccl.Config{HighPriority: true, MinCTAs: 1, MaxCTAs: 4, Network: "Socket"}
		g, err := dist.Init(t.Context(), nccl.Configure(dist.Config{Backend: dist.NCCL, Device: device}, options))
		require.NoError(t, err)
		defer g.Close()
		x := torch.Ones([]int{1 << 20}, device)
		require.NoError(t, g.AllReduce(t.Context(), x, dist.Sum))
		assert.Equal(t, float64(g.Size()), x.Mean().Item())
		require.NoError(t, g.Barrier(t.Context()))

		if g.Rank() == g.Size()-1 {
			g.Abort(errors.New("out of patience"))
		}
		assert.ErrorContains(t, g.AllReduce(t.Context(), x, dist.Sum), "out of patience")
		assert.NoError(t, cuda.Synchronize(device))
	})
}
