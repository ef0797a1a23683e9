package gallop_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/table"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/pretrained/lora"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// Each of these folders was saved by two ranks of newJob, in float16, after 5 updates: version 2 under FSDP.
func TestEveryReleasedFormatStillOpens(t *testing.T) {
	fully := func() gallop.Config {
		config := scaled
		config.Strategy = fsdp.NewStrategy(fsdp.Config{})
		return config
	}
	if dir := os.Getenv("GALLOP_TEST_WRITE_CHECKPOINT"); dir != "" { // for the next version's
		ranks.Run(t, 2, func(t *testing.T) {
			run(t, fully(), func(ctx context.Context, acc *gallop.Accelerator) {
				j := newJob(ctx, t, acc, dir, 0)
				require.NoError(t, j.trainTo(ctx, t, 5))
				require.NoError(t, j.ckpt.SaveScored(ctx, 0.25))
			})
		})
	}
	dir := ranks.Dir(t)
	runs := 0
	// train goes on from a checkpoint, if it is given one.
	train := func(t *testing.T, config gallop.Config, from string) (seen []int, weights map[string]*torch.Tensor) {
		runs++
		run(t, config, func(ctx context.Context, acc *gallop.Accelerator) {
			j := newJob(ctx, t, acc, filepath.Join(dir, fmt.Sprint(acc.WorldSize(), "-", runs)), 0)
			if from != "" {
				info := must(j.ckpt.ResumeOrFork(ctx, from))(t)
				require.Equal(t, []any{5, 2, 0.25}, []any{info.Step, info.WorldSize, *info.Score})
			}
			require.NoError(t, j.trainTo(ctx, t, 9))
			seen, weights = j.seen, map[string]*torch.Tensor{}
			require.NoError(t, acc.WithWholeModel(ctx, j.model, func() error {
				for name, w := range nn.StateDict(j.model) {
					weights[name] = w.Clone()
				}
				return nil
			}))
		})
		return seen, weights
	}
	for _, size := range []int{1, 3} {
		ranks.Run(t, size, func(t *testing.T) {
			runs = 0
			wantSeen, want := train(t, scaled, "")
			for _, from := range []string{"testdata/checkpoint-v1", "testdata/checkpoint-v2"} {
				for _, config := range []gallop.Config{scaled, fully()} {
					seen, got := train(t, config, from)
					require.Equal(t, wantSeen[5*6/size:], seen)
					oracle.CloseDicts(t, want, got, 1e-3)
				}
			}
		})
	}
}

// tuneOnATable has the parts whose saved form is of Gallop's own making: the digests of a frozen base, an adapter's
// scale, a moving average, and a place in a shuffled table. It goes on from a checkpoint, if it is given one.
func tuneOnATable(t *testing.T, dir, from string, updates int) (seen []int, weights map[string]*torch.Tensor) {
	type row struct{ N int }
	var lines []byte
	for n := range 40 {
		lines = fmt.Appendf(lines, "{\"n\": %d}\n", n)
	}
	file := filepath.Join(t.TempDir(), "rows.jsonl")
	require.NoError(t, os.WriteFile(file, lines, 0o644))

	run(t, gallop.Config{}, func(ctx context.Context, acc *gallop.Accelerator) {
		stream := must(table.Open[row](ctx, file))(t).Stream(table.Config{Shuffle: true})
		loader := gallop.PrepareLoader(acc, data.FromStream(stream, data.Stack[struct{ N *torch.Tensor }, row]), data.Config{BatchSize: 4})
		model := nn.NewSequential(nn.NewLinear(1, 6), nn.NewLinear(6, 1))
		opt := optim.NewAdamW(must(lora.Add(model, lora.Config{Rank: 1, Alpha: 3}))(t).Parameters(), 0.01)
		require.NoError(t, acc.Prepare(ctx, model, opt))
		average := nn.NewMovingAverage(model, nn.WithFrozen(false))
		ckpt := acc.Checkpoints(dir, checkpoint.State{"model": gallop.Trainable(model), "opt": opt, "average": average, "data": loader})
		if from != "" {
			must(ckpt.ResumeOrFork(ctx, from))(t)
		}
		for window, err := range loader.Windows(ctx, 1) {
			require.NoError(t, err)
			seen = append(seen, torch.ToSlice[int](window[0].N)...)
			step(ctx, t, acc, opt, window, func(b struct{ N *torch.Tensor }) *torch.Tensor {
				x := b.N.DivScalar(40.0).Unsqueeze(1)
				return nn.MSE(model.Forward(x), x.Square())
			})
			average.Update(0.5)
			if acc.Updates() == updates {
				break
			}
		}
		require.NoError(t, ckpt.Save(ctx))
		average.Use(func() { weights = nn.StateDict(nn.Clone(model)) })
	})
	return seen, weights
}

func TestAReleasedCheckpointOfAnAdapterStillOpens(t *testing.T) {
	if dir := os.Getenv("GALLOP_TEST_WRITE_CHECKPOINT"); dir != "" {
		tuneOnATable(t, dir+"-adapter", "", 5)
	}
	wantSeen, want := tuneOnATable(t, t.TempDir(), "", 9)
	seen, got := tuneOnATable(t, t.TempDir(), "testdata/checkpoint-v2-adapter", 9)
	require.Equal(t, wantSeen[5*4:], seen)
	oracle.CloseDicts(t, want, got, 1e-5)
}
