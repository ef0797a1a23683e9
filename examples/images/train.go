package main

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math"
	"slices"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/vision"
	"github.com/gallop-ml/gallop/examples/recipe"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

type dataset = data.Dataset[vision.Sample]

func train(ctx context.Context, acc *gallop.Accelerator) error {
	switch {
	case *evalArchive == "" && *evalData != "":
		return errors.New("--eval-data needs --eval-model")
	case !(0 <= *holdOut && *holdOut < 1) || *skipBad < 0:
		return errors.New("--hold-out must be at least 0 and under 1, and --skip-bad cannot be negative")
	}
	augment := vision.Compose(
		vision.RandomResizedCrop(side, side, vision.CropConfig{}),
		vision.RandomHorizontalFlip(0.5),
		vision.ColorJitter(vision.JitterConfig{Brightness: *jitter, Contrast: *jitter, Saturation: *jitter}),
		normalize,
	)
	folder, err := vision.OpenFolder(ctx, flags.Data, vision.FolderConfig{Transform: augment})
	if err != nil {
		return err
	}
	training, validation, err := divide(ctx, folder, acc.Seed())
	if err != nil {
		return err
	}
	c, err := load(ctx, acc, folder.Classes())
	if err != nil {
		return err
	}
	c.model.FreezeUnused(c.model.Outputs()[0].Name)

	var skippers []*data.Skipper[vision.Sample]
	skipping := func(images dataset) dataset {
		if *skipBad == 0 {
			return images
		}
		skippers = append(skippers, data.SkipBadFiles(images, *skipBad))
		return skippers[len(skippers)-1]
	}
	collate := data.Stack[vision.Batch, vision.Sample]
	if *mixUp != 0 || *cutMix != 0 {
		collate = vision.Mix(vision.MixConfig{Classes: len(c.classes), MixUp: *mixUp, CutMix: *cutMix})
	}
	return recipe.Train(ctx, acc, &flags, recipe.Job[vision.Batch]{
		Model:     c.model,
		Optimizer: optim.NewAdamW(nn.Parameters(c.model), flags.LR),
		Schedule:  optim.Constant{},
		Loader:    gallop.PrepareLoader(acc, data.FromDataset(skipping(training), collate), flags.Loader()),
		Loss:      func(b vision.Batch) *torch.Tensor { return nn.CrossEntropy(c.logits(b.Image), b.Label) },
		Finish: func(summary map[string]any) (err error) {
			summary["classes"] = folder.Classes()
			if validation != nil {
				if err := c.evaluate(ctx, acc, skipping(validation), summary); err != nil {
					return err
				}
			}
			summary["skipped"], err = countSkipped(ctx, acc, skippers)
			return err
		},
	})
}

// divide returns the images to train on, and those to evaluate on, if any.
func divide(ctx context.Context, folder *vision.Folder, seed uint64) (training, validation dataset, err error) {
	switch {
	case *evalArchive == "":
		return folder, nil, nil
	case *evalData != "":
		validation, err = vision.OpenFolder(ctx, *evalData, vision.FolderConfig{Transform: centred, Classes: folder.Classes()})
		return folder, validation, err
	case *holdOut == 0:
		return folder, folder.WithTransform(centred), nil
	}
	held := max(1, int(math.Round(*holdOut*float64(folder.Len()))))
	// One seed splits both alike.
	augmented, err := data.Split(folder, seed, folder.Len()-held, held)
	if err != nil {
		return nil, nil, err
	}
	plain, err := data.Split(folder.WithTransform(centred), seed, folder.Len()-held, held)
	if err != nil {
		return nil, nil, err
	}
	return augmented[0], plain[1], nil
}

// evaluate scores each image once. Ranks get different numbers of them, so they add up at the end.
func (c classifier) evaluate(ctx context.Context, acc *gallop.Accelerator, images dataset, summary map[string]any) error {
	config := data.Config{BatchSize: flags.BatchSize, Workers: flags.Workers, Unpadded: true}
	loader := gallop.PrepareLoader(acc, data.FromDataset[vision.Batch](images, nil), config)
	var correct, loss, seen float64
	err := acc.Join(ctx, func() error {
		for b, err := range loader.Batches(ctx) {
			if err != nil {
				return err
			}
			torch.Scope(func() {
				var logits *torch.Tensor
				torch.NoGrad(func() { acc.Autocast(func() { logits = c.logits(b.Image) }) })
				count := float64(b.Label.Size(0))
				correct += logits.ArgMax(torch.Dim(1)).Eq(b.Label).Sum().Item()
				loss += count * nn.CrossEntropy(logits.To(torch.Float32), b.Label).Item()
				seen += count
			})
		}
		return nil
	})
	if err != nil {
		return err
	}
	totals, err := acc.Sum(ctx, correct, loss, seen)
	if err != nil {
		return err
	}
	correct, loss, seen = totals[0], totals[1], totals[2]
	if math.IsNaN(loss) || math.IsInf(loss, 0) {
		return fmt.Errorf("the evaluation's loss is %v: lower --lr", loss)
	}
	summary["accuracy"] = correct / seen
	summary["eval_loss"] = loss / seen
	summary["evaluated"] = seen
	return nil
}

// countSkipped counts a file once, though several ranks may have met it.
func countSkipped(ctx context.Context, acc *gallop.Accelerator, skippers []*data.Skipper[vision.Sample]) (int, error) {
	var hashes []int64
	for _, skipper := range skippers {
		for _, path := range skipper.Skipped() {
			hash := fnv.New64a()
			hash.Write([]byte(path))
			hashes = append(hashes, int64(hash.Sum64()))
		}
	}
	all, err := acc.AllGather(ctx, torch.FromSlice(hashes).To(acc.Device()))
	if err != nil {
		return 0, err
	}
	hashes = torch.ToSlice[int64](all)
	slices.Sort(hashes)
	return len(slices.Compact(hashes)), nil
}
