// Command chat fine-tunes a language model of the Llama family on conversations, with LoRA or in full.
//
//	chat                                                # teaches a small model to answer in Go
//	chat --model NAME --data chats.jsonl --export tuned # rows hold "messages", with a "role" and a "content" each
//	chat --model NAME --adapter tuned --ask "Why is the sky blue?"
//	gallop launch -n 8 -- chat --model NAME --data chats.parquet --lora 0 --lr 1e-5 --strategy fsdp --precision bf16
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/examples/recipe"
	"github.com/gallop-ml/gallop/parallel"
	"github.com/gallop-ml/gallop/pretrained/hub"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/pretrained/lora"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

var (
	flags       = recipe.Flags{BatchSize: 4, LR: 2e-4, ExportsFolder: true}
	modelName   = flag.String("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "the model's folder, or its name on the Hugging Face hub")
	adapterName = flag.String("adapter", "", "a peft adapter's folder or name, to ask or to train further")
	rank        = flag.Int("lora", 16, "the rank of a new adapter, or 0 to train all weights")
	merge       = flag.Bool("merge", false, "export the model with the adapter merged into it, and not the adapter")
	contextSize = flag.Int("context", 1024, "tokens of each conversation to train on")
	holdOut     = flag.Float64("hold-out", 0.05, "share of the conversations to evaluate on and not train on: the last, and at most 500")
	recompute   = flag.Bool("recompute", false, "keep less for the backward pass, and compute each block twice")
	asText      = flag.Bool("special-tokens-as-text", false, "keep a special token's text in a message as text")
	showTokens  = flag.Bool("show-tokens", false, "print each conversation's tokens and labels, and train nothing")
	question    = flag.String("ask", "", "print the answer to this, and train nothing")
	maxTokens   = flag.Int("max-tokens", 128, "the longest answer")
)

func main() {
	flag.IntVar(&flags.Mesh.Tensor, "tensor-parallel", 1, "ranks that divide each block's layers among them")
	flags.Main("conversations, as JSON Lines or Parquet: a file, a folder or a URL (default: a small built-in set)", run)
}

// assistant is a model with what it needs to talk.
type assistant struct {
	acc       *gallop.Accelerator
	tokenizer *tokenizer.Tokenizer
	model     *llama.Model
	adapter   *lora.Adapter // or nil
}

func run(ctx context.Context, acc *gallop.Accelerator) (err error) {
	switch {
	case *rank < 0 || *contextSize < 2 || *maxTokens < 1 || !(*holdOut >= 0 && *holdOut < 1):
		return errors.New("--lora must be at least 0, --context at least 2, --max-tokens at least 1, and --hold-out at least 0 and below 1")
	case *question != "" && flags.Checkpoint+flags.Export != "":
		return errors.New("--ask reads no --checkpoint and writes no --export: export the run first, and name that with --adapter or --model")
	}
	fetch := hub.Model
	if *showTokens {
		fetch = hub.Tokenizer
	}
	dir, err := fetch(ctx, *modelName, hub.Config{})
	if err != nil {
		return err
	}
	if err := checkExport(dir); err != nil {
		return err
	}
	a := &assistant{acc: acc}
	if a.tokenizer, err = tokenizer.Load(ctx, dir); err != nil {
		return err
	}
	if *showTokens {
		return a.printTokens(ctx)
	}
	if err := a.load(ctx, dir); err != nil {
		return err
	}
	if *question == "" {
		return a.train(ctx)
	}
	if err := acc.PrepareForInference(ctx, a.model); err != nil {
		return err
	}
	return a.answer(ctx, "", []tokenizer.Message{{Role: "user", Content: *question}})
}

// checkExport finds a folder that will not do before the training, and not after it.
func checkExport(base string) error {
	other := "adapter_config.json"
	if *rank > 0 && !*merge {
		other = "config.json"
	}
	from, _ := os.Stat(base)
	to, _ := os.Stat(flags.Export)
	if _, err := os.Stat(filepath.Join(flags.Export, other)); to != nil && (err == nil || os.SameFile(from, to)) {
		return fmt.Errorf("%s has the model that training starts from, or a model and an adapter would share it: choose another folder", flags.Export)
	}
	return nil
}

func (a *assistant) load(ctx context.Context, dir string) (err error) {
	dtype := torch.Float32
	if frozen := *rank > 0 || *question != ""; frozen && !*merge && flags.Precision == amp.BFloat16 {
		dtype = torch.BFloat16
	}
	if a.model, err = llama.Load(ctx, dir, llama.DType(dtype), llama.Deferred()); err != nil {
		return err
	}
	switch {
	case *adapterName != "" && *rank == 0 && *question == "":
		return errors.New("--lora 0 trains no adapter: leave out one of --lora and --adapter")
	case *adapterName != "":
		if dir, err = hub.Model(ctx, *adapterName, hub.Config{}); err == nil {
			a.adapter, err = lora.Load(ctx, dir, a.model)
		}
	case *rank > 0 && *question == "":
		a.adapter, err = lora.Add(a.model, lora.Config{Rank: *rank, Alpha: float64(2 * *rank), BaseModel: *modelName, TaskType: "CAUSAL_LM"})
	}
	if *recompute {
		nn.Recompute(a.model, "model.layers.*")
	}
	return cmp.Or(err, parallel.Split(a.acc.Axes(), a.model, a.model.Plans()...))
}

// answer prints the greedy answer as it comes. All ranks compute it, since each may have only a part of the model.
func (a *assistant) answer(ctx context.Context, label string, messages []tokenizer.Message) error {
	prompt, err := a.tokenizer.EncodeChat(messages, tokenizer.ChatConfig{GenerationPrompt: true, SpecialTokensAsText: *asText})
	if err != nil {
		return err
	}
	show := func(text string) bool {
		if a.acc.IsMain() {
			fmt.Print(text)
		}
		return true
	}
	show(label)
	defer show("\n")
	config := llama.GenerateConfig{MaxTokens: *maxTokens, Tokenizer: a.tokenizer, Stream: func(d llama.Delta) bool { return show(d.Text) }}
	return a.acc.Join(ctx, func() (err error) {
		a.acc.Autocast(func() { _, err = a.model.Generate(ctx, [][]int{prompt}, config) })
		return err
	})
}
