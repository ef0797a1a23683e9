package data_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/gpu"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/torch"
)

func TestGPUBatchesMoveToTheDevice(t *testing.T) { batchesMoveTo(t, gpu.Need(t, 1)) }

func TestGPUBatchesMayHoldAnyView(t *testing.T) {
	device := gpu.Need(t, 1)
	grid := torch.Arange(12).View(3, 4)
	views := []*torch.Tensor{torch.Arange(4).Expand(3, 4), grid.T(), grid.Narrow(1, 1, 2), grid.Narrow(0, 0, 0)}
	collate := func([]int) ([]*torch.Tensor, error) { return views, nil }
	for _, workers := range []int{0, 2} {
		loader := data.NewLoader(data.FromDataset(data.Slice[int]{1}, collate), data.Config{BatchSize: 1, Workers: workers, Device: device})
		got, err := drain(t.Context(), loader)
		require.NoError(t, err)
		for i, view := range views {
			require.Equal(t, device, got[0][i].Device())
			oracle.Equal(t, view, got[0][i].To(torch.CPU))
		}
	}
}
