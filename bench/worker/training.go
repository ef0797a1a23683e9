package main

import (
	"context"
	"os"
	"slices"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

type mlp struct{ FC1, FC2, FC3, FC4 *nn.Linear }

func newMLP(width int) *mlp {
	return &mlp{nn.NewLinear(width, width), nn.NewLinear(width, width), nn.NewLinear(width, width), nn.NewLinear(width, width)}
}

func (m *mlp) Forward(x *torch.Tensor) *torch.Tensor {
	for _, layer := range [...]*nn.Linear{m.FC1, m.FC2, m.FC3} {
		x = torch.Tidy(func() *torch.Tensor { return layer.Forward(x).ReLU() })
	}
	return m.FC4.Forward(x)
}

type pair struct{ X, Y *torch.Tensor }

// newStep fits random targets. There are too many to learn by heart, so the loss stays comparable.
func newStep(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	model := newMLP(j.Width)
	batches := make([]pair, max(1, 4096/j.Batch))
	for i := range batches {
		both := torch.Randn([]int{acc.WorldSize(), 2, j.Batch, j.Width}).Select(0, acc.Rank()).To(acc.Device())
		batches[i] = pair{both.Select(0, 0), both.Select(0, 1)}
	}
	opt := optim.NewAdamW(nn.Parameters(model), 1e-3)
	loss := func(b pair) *torch.Tensor { return nn.MSE(model.Forward(b.X), b.Y) }
	return func(steps int) (figures, error) {
		var last gallop.StepResult
		seconds, err := timed(ctx, acc, steps, func() (err error) {
			i := acc.Updates() % len(batches)
			last, err = gallop.TrainStep(ctx, acc, opt, batches[i:i+1], loss)
			return err
		})
		if err != nil {
			return nil, err
		}
		return figures{"seconds": seconds, "loss": last.Loss.Item()}, nil
	}, acc.Prepare(ctx, model, opt)
}

// newFlat compares the second tenth of a long run, by when Go's heap has found its size, with the last.
func newFlat(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	train, err := newStep(ctx, acc, j)
	return func(steps int) (figures, error) {
		const tenth = 20 // parts
		var times, sizes []float64
		for range 10 * tenth {
			part, err := train(max(1, steps/(10*tenth)))
			if err != nil {
				return nil, err
			}
			times = append(times, part["seconds"])
			sizes = append(sizes, memory("VmRSS"))
		}
		median := func(values []float64) float64 { return slices.Sorted(slices.Values(values))[tenth/2] }
		return figures{
			"seconds early": median(times[tenth : 2*tenth]), "seconds late": median(times[9*tenth:]),
			"resident early": slices.Max(sizes[tenth : 2*tenth]), "resident late": slices.Max(sizes[9*tenth:]),
		}, nil
	}, err
}

func newCheckpoint(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	model := newMLP(j.Width)
	dir, err := os.MkdirTemp(j.Path, "checkpoint")
	if err != nil {
		return nil, err
	}
	ckpt := acc.Checkpoints(dir, checkpoint.State{"model": model})
	return func(steps int) (figures, error) {
		seconds, err := timed(ctx, acc, steps, func() error {
			if err := ckpt.Save(ctx); err != nil {
				return err
			}
			_, err := ckpt.Resume(ctx)
			return err
		})
		return figures{"seconds": seconds}, err
	}, acc.Prepare(ctx, model)
}
