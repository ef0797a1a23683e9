// This is the program in the first release's README. It must keep working as it is: never edit it.
package main

import (
	"context"
	"errors"
	"log"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

type MLP struct{ FC1, FC2 *nn.Linear } // saved as fc1.weight, fc1.bias, fc2.weight, fc2.bias

func (m *MLP) Forward(x *torch.Tensor) *torch.Tensor {
	return m.FC2.Forward(m.FC1.Forward(x).ReLU())
}

type Batch struct{ X, Y *torch.Tensor }

func main() {
	err := gallop.Run(context.Background(), gallop.Config{LogDir: "runs/mlp/logs"}, train)
	if err != nil && !errors.Is(err, gallop.ErrStopped) {
		log.Fatal(err)
	}
}

func train(ctx context.Context, acc *gallop.Accelerator) error {
	x := torch.Randn([]int{4096, 10}) // the task: which input is the largest?
	samples := data.FromTensors(Batch{x, x.ArgMax(torch.Dim(1))})
	loader := gallop.PrepareLoader(acc, samples, data.Config{BatchSize: 32, Shuffle: true})

	model := &MLP{FC1: nn.NewLinear(10, 64), FC2: nn.NewLinear(64, 10)}
	opt := optim.NewAdamW(nn.Parameters(model), 1e-2)
	if err := acc.Prepare(ctx, model, opt); err != nil {
		return err
	}
	ckpt := acc.Checkpoints("runs/mlp", checkpoint.State{"model": model, "opt": opt, "data": loader})
	if _, err := ckpt.Resume(ctx); err != nil { // no checkpoint yet is not an error
		return err
	}
	loss := func(b Batch) *torch.Tensor { return nn.CrossEntropy(model.Forward(b.X), b.Y) }
	for loader.Epoch() < 10 {
		for window, err := range loader.Windows(ctx, 2) { // two batches an update
			if err != nil {
				return err
			}
			step, err := gallop.TrainStep(ctx, acc, opt, window, loss, gallop.ClipNorm(1))
			if err != nil {
				return err
			}
			acc.Log(step.Number, "loss", step.Loss)
			if err := ckpt.Tick(ctx); err != nil { // saves when due; after SIGTERM, saves and stops
				return err
			}
		}
	}
	return ckpt.Save(ctx)
}
