// Command gpt trains a small transformer, by default on the bytes of the source of Go's standard
// library, and prints a sample of what it writes.
//
//	gallop launch -n 2 -- gpt --steps 1000 --checkpoint runs/gpt
//	gallop launch -n 8 -- gpt --layers 24 --width 2048 --heads 16 --strategy fsdp --tensor-parallel 2
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/examples/recipe"
	"github.com/gallop-ml/gallop/parallel"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

var (
	flags       = recipe.Flags{BatchSize: 8, LR: 3e-3, Steps: 400}
	prompt      = flag.String("prompt", "func (", "text that the sample starts with")
	sampleSize  = flag.Int("sample", 240, "bytes to generate")
	temperature = flag.Float64("temperature", 0.7, "of the sample: the lower, the likelier its tokens")
	functions   = flag.Bool("functions", false, "of Go source, train only on the short functions whose words are all in the vocabulary")
	anneal      = flag.Bool("anneal", false, "lower the learning rate to 0 at the last of --steps, which learns more but cannot be extended")
	dimensions  size
)

func main() {
	flag.IntVar(&dimensions.layers, "layers", 4, "transformer blocks")
	flag.IntVar(&dimensions.width, "width", 128, "features of each position")
	flag.IntVar(&dimensions.heads, "heads", 4, "attention heads")
	flag.IntVar(&dimensions.tokens, "vocabulary", byteTokens, "tokens: one for each byte, and the rest for the commonest words")
	flag.Float64Var(&dimensions.dropout, "dropout", 0.1, "probability of dropping a feature")
	flag.IntVar(&flags.Mesh.Tensor, "tensor-parallel", 1, "ranks that divide each block's layers among them")
	flags.Main("text file, or folder of them (default: the source of Go's standard library)", train)
}

func schedule() optim.Schedule {
	const warmUp = 30
	if *anneal {
		return optim.WarmUp(warmUp, optim.Cosine{Steps: max(1, flags.Steps-warmUp)})
	}
	// This rate does not depend on --steps, so a run that is extended equals one that was long.
	return optim.WarmUp(warmUp, optim.Func(func(step int) float64 { return 1 / math.Sqrt(1+float64(step)/100) }))
}

func readRows(path string) (rows *torch.Tensor, words *vocabulary, err error) {
	text, err := readText(path)
	if err != nil {
		return nil, nil, err
	}
	stride := contextSize
	if *functions {
		text, words = plainFunctions(text, dimensions.tokens)
		stride = 1 // so little text is seen many times, and would be learnt by its place in a row
	} else {
		words = newVocabulary(text, dimensions.tokens)
	}
	if len(text) <= contextSize {
		return nil, nil, fmt.Errorf("--functions leaves %d bytes of the text: give more Go source, or a larger --vocabulary", len(text))
	}
	rows, err = cutRows(text, words, stride)
	return rows, words, err
}

func train(ctx context.Context, acc *gallop.Accelerator) error {
	if err := dimensions.check(); err != nil {
		return err
	}
	switch {
	case *anneal && flags.Steps == 0:
		return errors.New("--anneal needs --steps")
	case !(*temperature > 0) || *sampleSize < 0:
		return errors.New("--temperature must be above 0, and --sample at least 0")
	}
	rows, words, err := readRows(flags.Data)
	if err != nil {
		return err
	}
	dimensions.tokens = words.size()
	model := nn.Defer(dimensions.newGPT) // so that a rank makes only the weights that it keeps
	if words.size() > byteTokens {
		model.Words = nn.NewBuffer(words.spellings())
	}
	headSize := dimensions.width / dimensions.heads
	err = parallel.Split(acc.Axes(), model,
		parallel.Column("blocks.*.qkv").Fused(3).InMultiplesOf(headSize), parallel.Row("blocks.*.out").InMultiplesOf(headSize),
		parallel.Column("blocks.*.up"), parallel.Row("blocks.*.down"))
	if err != nil {
		return err
	}
	return recipe.Train(ctx, acc, &flags, recipe.Job[*torch.Tensor]{
		Model:     model,
		Optimizer: optim.NewAdamW(nn.Parameters(model), flags.LR, optim.Betas(0.9, 0.95)),
		Schedule:  schedule(),
		Loader:    gallop.PrepareLoader(acc, data.FromTensors(rows), flags.Loader()),
		Loss: func(rows *torch.Tensor) *torch.Tensor {
			tokens := rows.To(torch.Int64)
			logits := model.Forward(tokens.Narrow(1, 0, contextSize))
			return nn.CrossEntropy(logits.Reshape(-1, words.size()), tokens.Narrow(1, 1, contextSize).Reshape(-1))
		},
		Options: []gallop.StepOption{gallop.ClipNorm(1)},
		Start: func() error {
			if model.Words != nil && !model.Words.To(torch.CPU).Equal(words.spellings()) {
				return errors.New("the checkpoint's tokens stand for other words: resume with the text that it was trained on")
			}
			return nil
		},
		Finish: func(map[string]any) error {
			divided := flags.Strategy == "fsdp" || flags.Mesh.Tensor > 1 // then it takes all ranks to run it
			if *sampleSize == 0 || !acc.IsMain() && !divided {
				return nil
			}
			return acc.Join(ctx, func() error { // the ranks draw words of different lengths
				sample := model.generate(words, *prompt, *sampleSize, *temperature, acc.Device())
				if acc.IsMain() {
					fmt.Println(sample)
				}
				return nil
			})
		},
	})
}
