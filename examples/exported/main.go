// Command exported trains any model that torch.export has saved, such as one from export.py beside this file.
//
//	python export.py distilbert/distilbert-base-uncased model --task sequence-classification
//	gallop launch -n 2 -- exported --model model.pt2 --data reviews.safetensors --export tuned.safetensors
//
// The data has a tensor for each of the model's inputs, under its name, with a row for each sample. The model's
// first output is the loss.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/examples/recipe"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/torch/weights"
)

var (
	flags   = recipe.Flags{BatchSize: 8, LR: 5e-5}
	archive = flag.String("model", "", ".pt2 file or URL")
)

func main() { flags.Main("safetensors file with a tensor for each input", train) }

type batch = map[string]*torch.Tensor

func train(ctx context.Context, acc *gallop.Accelerator) error {
	if *archive == "" || flags.Data == "" {
		return errors.New("both --model and --data are needed: see --help")
	}
	model, err := export.Load(ctx, *archive, export.Deferred())
	if err != nil {
		return err
	}
	outputs := model.Outputs()
	if len(outputs) == 0 || len(outputs[0].Shape) > 0 || !outputs[0].DType.IsFloatingPoint() {
		return fmt.Errorf("the model's first output must be its loss, and it gives %v: export it with labels", outputs)
	}
	if frozen := model.FreezeUnused(outputs[0].Name); len(frozen) > 0 {
		acc.Logger().Info("the loss does not depend on some parameters, which stay as they are", "first", frozen[0], "count", len(frozen))
	}
	samples, err := readSamples(ctx, model.Inputs())
	if err != nil {
		return err
	}
	return recipe.Train(ctx, acc, &flags, recipe.Job[batch]{
		Model:     model,
		Optimizer: optim.NewAdamW(nn.Parameters(model), flags.LR),
		Schedule:  optim.Constant{},
		Loader:    gallop.PrepareLoader(acc, data.FromTensors(samples), flags.Loader()),
		Loss:      func(b batch) *torch.Tensor { return model.ForwardNamed(b)[0].Tensor },
		Finish:    func(map[string]any) error { return nil },
	})
}

// readSamples keeps any tensor that is no input, so that the model says so rather than train without it.
func readSamples(ctx context.Context, inputs []export.Value) (batch, error) {
	samples, err := weights.Load(ctx, flags.Data)
	if err != nil {
		return nil, err
	}
	for _, input := range inputs {
		if samples[input.Name] == nil {
			return nil, fmt.Errorf("%s has no tensor %q: the model takes %v", flags.Data, input.Name, inputs)
		}
	}
	return samples, nil
}
