package ddp_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/dist"
	"github.com/gallop-ml/gallop/torch/nn"
)

// With one GPU, both ranks use it and exchange through the host.
func TestGPUTraining(t *testing.T) {
	gpus := cuda.DeviceCount()
	if gpus == 0 {
		t.Skip("needs a GPU")
	}
	ranks.Run(t, 2, func(t *testing.T) {
		config := dist.Config{Device: torch.CUDA(ranks.Rank() % gpus), Backend: dist.NCCL}
		if gpus == 1 {
			config.Backend = dist.Gloo
		}
		g, err := dist.Init(t.Context(), config)
		require.NoError(t, err)
		defer g.Close()
		require.NoError(t, cuda.WithDevice(config.Device, func() { trainOnDevice(t, g, config.Device) }))
		require.NoError(t, g.Barrier(t.Context()))
	})
}

func trainOnDevice(t *testing.T, g *dist.Group, device torch.Device) {
	for _, sharded := range []bool{false, true} {
		r := &rank{T: t, Group: g, sharded: sharded}
		model, alone := twins(func() *nn.Sequential {
			m := nn.NewSequential(nn.Func(func(x *torch.Tensor) *torch.Tensor { return x.To(device) }), newMLP())
			nn.To(m, device)
			return m
		})
		r.start(ddp.Config{BucketBytes: 64})
		opt, aloneOpt := r.prepare(model), newAdamW(alone)
		r.trainBoth(0, alone, aloneOpt, model, opt)
		r.backward([]*torch.Tensor{lossOf(model), nil}[r.Rank()])
		r.step(opt)
		r.stepAlone(aloneOpt, lossOf(alone))
		r.trainBoth(1, alone, aloneOpt, model, opt)
	}

	r := &rank{T: t, Group: g}
	x := torch.Randn([]int{8, 3, 5, 5}, torch.NewGenerator(torch.CPU, 5)).To(device)
	compareBatchNorm(r, x, 3, 1e-4)
	compareBatchNorm(r, x, 8, 1e-4)
	compareBatchNorm(r, x.To(torch.ChannelsLast), 3, 1e-4, nn.WithAffine(false))
	compareBatchNorm(r, x.To(torch.Float16), 3, 2e-3)
}
