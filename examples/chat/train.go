package main

import (
	"context"
	"fmt"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/examples/recipe"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

func (a *assistant) train(ctx context.Context) error {
	set, err := a.readSet(ctx)
	if err != nil {
		return err
	}
	params, saved := nn.Parameters(a.model), any(a.model)
	if a.adapter != nil {
		params, saved = a.adapter.Parameters(), gallop.Trainable(a.model)
	}
	var before float64
	job := recipe.Job[data.Packed]{
		Model:     a.model,
		Saved:     saved,
		Optimizer: optim.NewAdamW(params, flags.LR),
		Schedule:  optim.Constant{},
		Loader:    gallop.PrepareLoader(a.acc, data.FromDataset(set.training, data.PackSequences), flags.Loader()),
		Loss:      a.model.Loss,
		Options:   []gallop.StepOption{gallop.ClipNorm(1), gallop.WeightBy(func(b data.Packed) int { return b.Targets })},
		Tokens:    func(b data.Packed) int { return b.Tokens.Numel() },
		Export:    func() error { return a.export(ctx) },
		Start: func() (err error) {
			if a.acc.IsMain() {
				fmt.Println("Question:", set.question[len(set.question)-1].Content)
			}
			before, err = a.examine(ctx, "Before: ", set)
			return err
		},
		Finish: func(summary map[string]any) error {
			after, err := a.examine(ctx, "After: ", set)
			summary["evaluated"] = len(set.heldOut)
			if len(set.heldOut) > 0 {
				summary["eval_loss_before"] = before
				summary["eval_loss"] = after
			}
			return err
		},
	}
	a.acc.Logger().Info(nn.CountParameters(a.model).String())
	return recipe.Train(ctx, a.acc, &flags, job)
}

// examine answers the set's question, and returns the mean loss of the assistant's tokens in the held-out rows.
func (a *assistant) examine(ctx context.Context, label string, set *set) (float64, error) {
	nn.Eval(a.model)
	defer nn.Train(a.model)
	if err := a.answer(ctx, label, set.question); err != nil || len(set.heldOut) == 0 {
		return 0, err
	}
	loader := gallop.PrepareLoader(a.acc, data.FromDataset(set.heldOut, data.PackSequences), data.Config{BatchSize: flags.BatchSize, Unpadded: true})
	sum, count := 0.0, 0
	err := a.acc.Join(ctx, func() error {
		for batch, err := range loader.Batches(ctx) {
			if err != nil {
				return err
			}
			score := func() float64 { return a.model.Loss(batch).Item() }
			torch.NoGrad(func() { a.acc.Autocast(func() { sum += torch.Tidy(score) * float64(batch.Targets) }) })
			count += batch.Targets
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	return a.acc.Mean(ctx, sum, count)
}

func (a *assistant) export(ctx context.Context) error {
	save := a.model.Save
	if a.adapter != nil && !*merge {
		save = a.adapter.Save
	} else if a.adapter != nil {
		if err := a.adapter.Merge(); err != nil {
			return err
		}
	}
	if err := save(ctx, a.acc, flags.Export); err != nil || !a.acc.IsMain() {
		return err
	}
	return a.tokenizer.Save(ctx, flags.Export)
}
