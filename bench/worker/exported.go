package main

import (
	"context"
	"path/filepath"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

// newExportedStep trains what bench/peer/exported.py has written.
func newExportedStep(ctx context.Context, acc *gallop.Accelerator, j job) (work, error) {
	model, err := export.Load(ctx, filepath.Join(j.Path, j.Model+".pt2"))
	if err != nil {
		return nil, err
	}
	data, err := weights.Load(ctx, filepath.Join(j.Path, j.Model+".safetensors"))
	if err != nil {
		return nil, err
	}
	batches := make([]map[string]*torch.Tensor, data["labels"].Size(0))
	for i := range batches {
		batches[i] = map[string]*torch.Tensor{}
		for name, t := range data {
			batches[i][name] = t.Select(0, i).To(acc.Device())
		}
	}
	opt := optim.NewAdamW(nn.Parameters(model), 1e-6)
	if err := acc.Prepare(ctx, model, opt); err != nil {
		return nil, err
	}
	torch.ManualSeed(1)
	loss := func(batch map[string]*torch.Tensor) *torch.Tensor { return model.ForwardNamed(batch).Get("loss") }
	var last gallop.StepResult
	step := func() (err error) {
		last, err = gallop.TrainStep(ctx, acc, opt, batches[acc.Updates()%len(batches):][:1], loss)
		return err
	}
	return func(steps int) (figures, error) {
		seconds, err := timed(ctx, acc, steps, step)
		if err != nil {
			return nil, err
		}
		return figures{"seconds": seconds, "loss": last.Loss.Item()}, nil
	}, nil
}
