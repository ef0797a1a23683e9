package main

import (
	"context"
	"os"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

const positions = 128

// decoder has a GPT's blocks, and so nearly all of its weights and work.
type decoder struct{ Blocks []*nn.TransformerEncoderLayer }

func newDecoder(layers, width int) *decoder {
	m := &decoder{}
	for range layers {
		m.Blocks = append(m.Blocks, nn.NewTransformerEncoderLayer(width, 4,
			nn.WithFeedForward(4*width), nn.WithDropout(0), nn.WithBatchFirst(true), nn.WithNormFirst(true)))
	}
	return m
}

func (m *decoder) loss(b pair) *torch.Tensor {
	x := b.X
	for _, block := range m.Blocks {
		x = torch.Tidy(func() *torch.Tensor { return block.Forward(x, nn.WithCausal(true)) })
	}
	return nn.MSE(x, b.Y)
}

// newDecoderStep fits random targets, new ones at each step. With Resumes, it then saves, resumes and steps again.
func newDecoderStep(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	model := nn.Defer(func() *decoder { return newDecoder(j.Layers, j.Width) })
	opt := optim.NewAdamW(nn.Parameters(model), 1e-4)
	if err := acc.Prepare(ctx, model, opt); err != nil {
		return nil, err
	}
	random := torch.NewGenerator(torch.CPU, uint64(acc.Rank()))
	var last gallop.StepResult
	step := func() (err error) {
		both := torch.Randn([]int{2, j.Batch, positions, j.Width}, random).To(acc.Device())
		defer both.Free()
		last, err = gallop.TrainStep(ctx, acc, opt, []*torch.Tensor{both}, func(both *torch.Tensor) *torch.Tensor {
			return model.loss(pair{both.Select(0, 0), both.Select(0, 1)})
		})
		return err
	}
	return func(steps int) (figures, error) {
		seconds, err := timed(ctx, acc, steps, step)
		if err == nil && j.Resumes {
			if err = saveAndResume(ctx, acc, j.Path, checkpoint.State{"model": model, "opt": opt}); err == nil {
				err = step()
			}
		}
		if err != nil {
			return nil, err
		}
		return figures{"seconds": seconds, "loss": last.Loss.Item()}, nil
	}, step() // the first makes the optimizer's state
}

func saveAndResume(ctx context.Context, acc *gallop.Accelerator, parent string, state checkpoint.State) error {
	dir, err := gallop.OnMain(acc, func() (string, error) { return os.MkdirTemp(parent, "checkpoint") })
	if err != nil {
		return err
	}
	ckpt := acc.Checkpoints(dir, state)
	if err := ckpt.Save(ctx); err != nil {
		return err
	}
	_, err = ckpt.Resume(ctx)
	return err
}
