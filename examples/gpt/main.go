// Command gpt trains a small byte-level transformer, by default on the source of Go's standard
// library, and prints a sample of what it writes.
//
//	gallop launch -n 2 -- gpt --steps 1000 --checkpoint runs/gpt
package main

import (
	"context"
	"flag"
	"fmt"
	"math"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/examples/recipe"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

var (
	flags      = recipe.Flags{BatchSize: 8, LR: 3e-3, Steps: 400}
	prompt     = flag.String("prompt", "func (", "text that the sample starts with")
	sampleSize = flag.Int("sample", 240, "bytes to generate")
)

func main() {
	flags.Main("text file, or folder of them (default: the source of Go's standard library)", train)
}

func train(ctx context.Context, acc *gallop.Accelerator) error {
	rows, err := readRows(flags.Data)
	if err != nil {
		return err
	}
	model := newGPT()
	return recipe.Train(ctx, acc, &flags, recipe.Job[*torch.Tensor]{
		Model:     model,
		Optimizer: optim.NewAdamW(nn.Parameters(model), flags.LR, optim.Betas(0.9, 0.95)),
		// The rate does not depend on --steps, so a run that is extended equals one that was long.
		Schedule: optim.WarmUp(30, optim.Func(func(step int) float64 { return 1 / math.Sqrt(1+float64(step)/100) })),
		Loader:   gallop.PrepareLoader(acc, data.FromTensors(rows), flags.Loader()),
		Loss: func(rows *torch.Tensor) *torch.Tensor {
			tokens := rows.To(torch.Int64)
			logits := model.Forward(tokens.Narrow(1, 0, contextSize))
			return nn.CrossEntropy(logits.Reshape(-1, vocabulary), tokens.Narrow(1, 1, contextSize).Reshape(-1))
		},
		Options: []gallop.StepOption{gallop.ClipNorm(1)},
		Finish: func(map[string]any) error {
			if acc.IsMain() && *sampleSize > 0 {
				fmt.Println(model.generate(*prompt, *sampleSize, acc.Device()))
			}
			return nil
		},
	})
}
