// Finetune trains a pretrained GPT-2 further on a text file, and exports a folder that Python's
// transformers loads.
//
//	go run . --data book.txt --ranks 2 --export out --prompt "Once upon"
//
// The model is a folder, or a name on the Hugging Face hub. Progress goes to standard error, and the
// last line of standard output is a JSON summary.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"time"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/examples/recipe"
	"github.com/gallop-ml/gallop/pretrained/hub"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
	_ "github.com/gallop-ml/gallop/remote/s3" // --export may be an s3:// URL
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
	"github.com/gallop-ml/gallop/track"
)

type options struct {
	strategy                                     string
	model, data, export, prompt                  string
	ranks, steps, batchSize, accumulate, context int
	lr                                           float64
	precision                                    amp.Precision
	seed                                         uint64
}

func main() {
	log.SetFlags(0)
	var o options
	flag.StringVar(&o.model, "model", "distilbert/distilgpt2", "a GPT-2 model's folder, or its `name` on the Hugging Face hub, which may end in @revision")
	flag.StringVar(&o.data, "data", "", "the text `file` to train on (required)")
	flag.StringVar(&o.export, "export", "", "write the trained model to this `folder` or URL")
	flag.StringVar(&o.prompt, "prompt", "", "print how the trained model goes on from this `text`")
	flag.IntVar(&o.ranks, "ranks", 1, "start `N` ranks on this host, unless a launcher has started some")
	flag.IntVar(&o.steps, "steps", 100, "make `N` updates")
	flag.IntVar(&o.batchSize, "batch-size", 4, "`N` sequences in each rank's batch")
	flag.IntVar(&o.accumulate, "accumulate", 1, "`K` batches in an update")
	flag.IntVar(&o.context, "context", 128, "`N` tokens in a sequence")
	flag.Float64Var(&o.lr, "lr", 5e-5, "AdamW's first learning `rate`, which falls linearly to zero")
	flag.Var(&o.precision, "precision", "compute in this `type`: fp32, bf16 or fp16")
	flag.Uint64Var(&o.seed, "seed", 42, "the `seed` of dropout and the order of the data")
	flag.StringVar(&o.strategy, "strategy", "ddp", recipe.Strategies)
	flag.Parse()
	if err := run(context.Background(), o, flag.Args()); err != nil {
		log.Fatal("finetune: ", err)
	}
}

func run(ctx context.Context, o options, extra []string) error {
	switch {
	case len(extra) > 0:
		return fmt.Errorf("%q is not a flag; see --help", extra[0])
	case o.data == "":
		return errors.New("name a text file with --data; see --help")
	case min(o.ranks, o.steps, o.batchSize, o.accumulate, o.context) < 1:
		return errors.New("--ranks, --steps, --batch-size, --accumulate and --context must be at least 1")
	case !(o.lr > 0) || math.IsInf(o.lr, 0):
		return errors.New("--lr must be a positive number")
	}
	strategy, err := recipe.NewStrategy(cmp.Or(o.strategy, "ddp"), true)
	if err != nil {
		return err
	}
	text, err := readText(o.data)
	if err != nil {
		return err
	}
	// Before the ranks join, so that none of them times out on another's download.
	dir, err := hub.Model(ctx, o.model, hub.Config{})
	if err != nil {
		return err
	}
	return gallop.Run(ctx, gallop.Config{Ranks: o.ranks, Precision: o.precision, Seed: &o.seed, Strategy: strategy},
		func(ctx context.Context, acc *gallop.Accelerator) error { return train(ctx, acc, o, dir, string(text)) })
}

// batch holds sequences, and for each position the token that follows it.
type batch struct{ Tokens, Next *torch.Tensor }

func sequences(tokens []int, length int) batch {
	count := (len(tokens) - 1) / length
	return batch{torch.FromSlice(tokens[:count*length], count, length), torch.FromSlice(tokens[1:count*length+1], count, length)}
}

type summary struct {
	Ranks        int     `json:"ranks"`
	Steps        int     `json:"steps"`
	FirstLoss    float64 `json:"first_loss"`
	Loss         float64 `json:"loss"`
	TrainSeconds float64 `json:"train_seconds"`
}

func train(ctx context.Context, acc *gallop.Accelerator, o options, dir, text string) error {
	c, err := loadConfig(dir)
	if err != nil {
		return err
	}
	codec, err := tokenizer.Load(ctx, dir)
	if err != nil {
		return err
	}
	tokens, err := encode(codec, text, c.VocabSize)
	if err != nil {
		return fmt.Errorf("%s: %w", o.data, err)
	}
	prompt, err := encode(codec, o.prompt, c.VocabSize)
	if err != nil {
		return fmt.Errorf("--prompt: %w", err)
	}
	switch {
	case o.context > c.Positions:
		return fmt.Errorf("--context is %d, but the model has only %d positions", o.context, c.Positions)
	case len(tokens) <= o.context:
		return fmt.Errorf("%s has %d tokens, and one sequence needs %d: add text, or lower --context", o.data, len(tokens), o.context+1)
	}
	if acc.IsMain() && o.export != "" {
		if err := checkExport(ctx, dir, o.export); err != nil {
			return err
		}
	}
	model, err := loadModel(ctx, dir, c)
	if err != nil {
		return err
	}
	result, err := fit(ctx, acc, o, model, sequences(tokens, o.context))
	if err != nil {
		return err
	}
	return acc.WithWholeModel(ctx, model, func() error {
		if !acc.IsMain() {
			return nil
		}
		if o.export != "" {
			if err := export(ctx, model, dir, o.export); err != nil {
				return err
			}
		}
		if len(prompt) > 0 {
			completion, err := codec.Decode(complete(model, prompt, c.Positions))
			if err != nil {
				return err
			}
			fmt.Println(completion)
		}
		return json.NewEncoder(os.Stdout).Encode(result)
	})
}

func fit(ctx context.Context, acc *gallop.Accelerator, o options, model *GPT2, all batch) (result summary, err error) {
	opt := optim.NewAdamW(nn.Parameters(model), o.lr)
	if err := acc.Prepare(ctx, model, opt, optim.NewScheduler(opt, optim.Linear{From: 1, Steps: o.steps})); err != nil {
		return result, err
	}
	loader := gallop.PrepareLoader(acc, data.FromTensors(all), data.Config{BatchSize: o.batchSize, Shuffle: true})
	if acc.IsMain() {
		acc.Track(track.NewProgress(os.Stderr, o.steps))
	}
	loss := func(b batch) *torch.Tensor {
		logits := model.Forward(b.Tokens)
		return nn.CrossEntropy(logits.View(-1, logits.Size(-1)), b.Next.Reshape(-1))
	}
	start := time.Now()
	for result.Steps < o.steps {
		for window, err := range loader.Windows(ctx, o.accumulate) {
			if err != nil {
				return result, err
			}
			step, err := gallop.TrainStep(ctx, acc, opt, window, loss, gallop.ClipNorm(1))
			if err != nil {
				return result, err
			}
			if result.Loss, err = acc.Mean(ctx, step.Loss.Item(), 1); err != nil {
				return result, err
			}
			if math.IsNaN(result.Loss) || math.IsInf(result.Loss, 0) {
				return result, fmt.Errorf("the loss is %v at update %d: lower --lr", result.Loss, step.Number)
			}
			acc.Log(step.Number, "loss", result.Loss)
			if result.Steps = step.Number; result.Steps == 1 {
				result.FirstLoss = result.Loss
			}
			if result.Steps == o.steps {
				break
			}
		}
	}
	result.Ranks = acc.WorldSize()
	result.TrainSeconds = time.Since(start).Seconds()
	return result, acc.Synchronize(ctx) // on a GPU, the last reduction may yet fail
}

// complete appends the likeliest token, again and again.
func complete(model *GPT2, tokens []int, positions int) []int {
	const count = 24
	nn.Eval(model)
	torch.NoGrad(func() {
		for range count {
			torch.Scope(func() {
				recent := tokens[max(0, len(tokens)-positions):]
				logits := model.Forward(torch.FromSlice(recent, 1, len(recent)).To(model.Tokens.Weight.Device()))
				tokens = append(tokens, int(logits.Index(0, -1).ArgMax().Item()))
			})
		}
	})
	return tokens
}
