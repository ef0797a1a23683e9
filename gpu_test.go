package gallop_test

import (
	"context"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/ddp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/cuda"
	"github.com/gallop-ml/gallop/torch/nn"
)

// trainsAndResumes runs on whatever device the Accelerator chooses.
func trainsAndResumes(t *testing.T, size int, device string) {
	dir := ranks.Dir(t)
	ranks.Run(t, size, func(t *testing.T) {
		for i, precision := range []amp.Precision{amp.Float32, amp.BFloat16, amp.Float16, amp.Float8} {
			var results []map[string]*torch.Tensor
			for _, leg := range []struct {
				folder string
				to     int
			}{{"unbroken", 6}, {"broken", 3}, {"broken", 6}} {
				config := gallop.Config{Precision: precision, Scaler: scaled.Scaler}
				if device == "cpu" {
					config.Device = new(torch.CPU)
				}
				if i%2 == 1 {
					config.Strategy = ddp.NewShardedStrategy(ddp.Config{})
				}
				require.NoError(t, gallop.Run(t.Context(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
					j := newJob(ctx, t, acc, filepath.Join(dir, fmt.Sprint(leg.folder, precision)), 0.3)
					must(j.ckpt.Resume(ctx))(t)
					before := nn.Parameters(j.model)[0].Tensor.Detach().Clone()
					require.NoError(t, j.trainTo(ctx, t, leg.to))
					require.Equal(t, device, before.Device().Type())
					require.False(t, before.Equal(nn.Parameters(j.model)[0].Tensor))
					results = append(results, nn.StateDict(j.model))
					return j.ckpt.Save(ctx)
				}))
			}
			oracle.EqualDicts(t, results[0], results[2])
		}
	})
}

func TestEveryPrecisionTrainsAndResumes(t *testing.T) { trainsAndResumes(t, 2, "cpu") }

func TestEveryPrecisionTrainsAndResumesOnGPUs(t *testing.T) {
	if cuda.DeviceCount() == 0 {
		t.Skip("needs a GPU")
	}
	trainsAndResumes(t, min(2, cuda.DeviceCount()), "cuda")
}
