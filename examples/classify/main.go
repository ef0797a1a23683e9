// Command classify learns to label short texts. It shows batches of sequences that differ in length,
// and an evaluation that the ranks share.
//
//	gallop launch -n 2 -- classify --data reviews.jsonl
//
// Each record of the file is like {"text": "A fine film.", "label": "positive"}. With no file, the
// task is to tell which package of Go's standard library a line is from. A tenth of the records is
// held out, and the last line of standard output is a JSON summary with the accuracy on them.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"log"
	"os"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/examples/recipe"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

var (
	dataFile  = flag.String("data", "", `JSON Lines file of {"text": ..., "label": ...} (default: lines of Go's standard library)`)
	epochs    = flag.Int("epochs", 3, "passes over the data")
	batchSize = flag.Int("batch-size", 32, "texts in each rank's batch")
	lr        = flag.Float64("lr", 1e-2, "learning rate")
	strategy  = flag.String("strategy", "ddp", recipe.Strategies)
)

func main() {
	log.SetFlags(0)
	var config gallop.Config
	flag.Var(&config.Precision, "precision", "fp32, bf16, fp16 or fp8")
	flag.Parse()
	if flag.NArg() > 0 {
		log.Fatalf("error: unexpected argument %q: see --help", flag.Arg(0))
	}
	var err error
	config.Strategy, err = recipe.NewStrategy(*strategy, true)
	if err == nil {
		err = gallop.Run(context.Background(), config, train)
	}
	gallop.Exit(err)
}

type sample struct {
	Words         []int
	Length, Label int
}

// batch is samples, field by field.
type batch struct {
	Words  *torch.Tensor // [n, longest], padded with 0
	Length []int
	Label  *torch.Tensor // [n]
}

type classifier struct {
	Embed *nn.Embedding
	GRU   *nn.GRU
	Drop  *nn.Dropout
	Head  *nn.Linear
}

func newClassifier(classes int) *classifier {
	const width = 32
	return &classifier{
		Embed: nn.NewEmbedding(vocabulary, width, nn.WithPaddingIndex(0)),
		GRU:   nn.NewGRU(width, width, nn.WithBatchFirst(true), nn.WithBidirectional(true)),
		Drop:  nn.NewDropout(0.2),
		Head:  nn.NewLinear(2*width, classes),
	}
}

// Forward reads each text to its true length, so padding changes no result.
func (m *classifier) Forward(b batch) *torch.Tensor {
	_, last := m.GRU.Forward(m.Embed.Forward(b.Words), nil, nn.WithLengths(b.Length)) // [directions, n, width]
	return m.Head.Forward(m.Drop.Forward(last.Transpose(0, 1).Flatten(1)))
}

func train(ctx context.Context, acc *gallop.Accelerator) error {
	samples, labels, err := readSamples(*dataFile)
	if err != nil {
		return err
	}
	parts, err := data.Split(samples, acc.Seed(), 0.9, 0.1)
	if err != nil {
		return err
	}
	pad := data.Pad[batch, sample](data.PadConfig{})
	loader := gallop.PrepareLoader(acc, data.FromDataset(parts[0], pad), data.Config{BatchSize: *batchSize, Shuffle: true})
	heldOut := gallop.PrepareLoader(acc, data.FromDataset(parts[1], pad), data.Config{BatchSize: *batchSize, Unpadded: true})

	model := newClassifier(len(labels))
	opt := optim.NewAdamW(nn.Parameters(model), *lr)
	if err := acc.Prepare(ctx, model, opt); err != nil {
		return err
	}
	loss := func(b batch) *torch.Tensor { return nn.CrossEntropy(model.Forward(b), b.Label) }
	accuracy, evaluated, err := evaluate(ctx, acc, model, heldOut)
	for err == nil && loader.Epoch() < *epochs {
		for window, err := range loader.Windows(ctx, 1) {
			if err != nil {
				return err
			}
			if _, err := gallop.TrainStep(ctx, acc, opt, window, loss, gallop.ClipNorm(1)); err != nil {
				return err
			}
		}
		accuracy, evaluated, err = evaluate(ctx, acc, model, heldOut)
		acc.Logger().Info("evaluated", "epoch", loader.Epoch(), "accuracy", accuracy)
	}
	if err != nil || !acc.IsMain() {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(map[string]any{
		"steps": acc.Updates(), "records": len(samples), "labels": labels, "accuracy": accuracy, "evaluated": evaluated,
	})
}

// evaluate scores each sample once. Ranks get different numbers of them, so they add up at the end.
func evaluate(ctx context.Context, acc *gallop.Accelerator, model *classifier, loader *data.Loader[batch]) (accuracy float64, count int, err error) {
	nn.Eval(model)
	defer nn.Train(model)
	var correct, seen float64
	err = acc.Join(ctx, func() error {
		for b, err := range loader.Batches(ctx) {
			if err != nil {
				return err
			}
			torch.Scope(func() {
				var logits *torch.Tensor
				torch.NoGrad(func() { acc.Autocast(func() { logits = model.Forward(b) }) })
				correct += logits.ArgMax(torch.Dim(1)).Eq(b.Label).Sum().Item()
				seen += float64(len(b.Length))
			})
		}
		return nil
	})
	if err != nil {
		return 0, 0, err
	}
	totals, err := acc.Sum(ctx, correct, seen)
	if err != nil {
		return 0, 0, err
	}
	return totals[0] / totals[1], int(totals[1]), nil
}
