// Command mnist trains a classifier on MNIST or Fashion-MNIST, and scores it on the test images.
//
//	gallop launch -n 2 -- mnist --data /usr/share/datasets/fashion-mnist --model cnn
package main

import (
	"context"
	"flag"
	"fmt"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/examples/recipe"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

var (
	flags     = recipe.Flags{BatchSize: 64, LR: 1e-3}
	modelName = flag.String("model", "mlp", "mlp or cnn")
)

func main() { flags.Main("folder of IDX files, gzipped or not", train) }

// batch holds bytes, which take a quarter of the memory of pixels.
type batch struct {
	Images *torch.Tensor // [n, 1, 28, 28]
	Labels *torch.Tensor // [n]
}

func (b batch) pixels() *torch.Tensor { return b.Images.To(torch.Float32).DivScalarInPlace(255) }

func train(ctx context.Context, acc *gallop.Accelerator) error {
	var model nn.Layer
	switch *modelName {
	case "mlp":
		model = newMLP()
	case "cnn":
		model = newCNN()
	default:
		return fmt.Errorf("--model is %q: use mlp or cnn", *modelName)
	}
	trainSet, err := readSet(flags.Data, "train")
	if err != nil {
		return err
	}
	testSet, err := readSet(flags.Data, "t10k")
	if err != nil {
		return err
	}
	return recipe.Train(ctx, acc, &flags, recipe.Job[batch]{
		Model:     model,
		Optimizer: optim.NewAdamW(nn.Parameters(model), flags.LR),
		Schedule:  optim.Constant{},
		Loader:    gallop.PrepareLoader(acc, data.FromTensors(trainSet), flags.Loader()),
		Loss:      func(b batch) *torch.Tensor { return nn.CrossEntropy(model.Forward(b.pixels()), b.Labels) },
		Finish:    func(summary map[string]any) error { return evaluate(ctx, acc, model, testSet, summary) },
	})
}

// evaluate scores each image once, however the ranks divide them.
func evaluate(ctx context.Context, acc *gallop.Accelerator, model nn.Layer, set batch, summary map[string]any) error {
	var correct, seen float64
	loader := gallop.PrepareLoader(acc, data.FromTensors(set), data.Config{BatchSize: 250, Unpadded: true})
	err := acc.Join(ctx, func() error { // ranks may get different numbers of batches
		for b, err := range loader.Batches(ctx) {
			if err != nil {
				return err
			}
			torch.Scope(func() {
				var logits *torch.Tensor
				torch.NoGrad(func() { acc.Autocast(func() { logits = model.Forward(b.pixels()) }) })
				correct += logits.ArgMax(torch.Dim(1)).Eq(b.Labels).Sum().Item()
				seen += float64(b.Labels.Numel())
			})
		}
		return nil
	})
	if err != nil {
		return err
	}
	totals, err := acc.Sum(ctx, correct, seen)
	if err == nil {
		summary["accuracy"] = totals[0] / totals[1]
		summary["evaluated"] = int(totals[1])
	}
	return err
}
