package llama_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/data/table"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/pretrained/hub"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/pretrained/lora"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/optim"
)

type conversation struct {
	Messages []tokenizer.Message `json:"messages"`
}

// This trains an adapter for one epoch on conversations that need not fit in memory, with the base sharded in bfloat16.
func Example() {
	config := gallop.Config{Precision: amp.BFloat16, Strategy: fsdp.NewStrategy(fsdp.Config{})}
	gallop.Exit(gallop.Run(context.Background(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
		dir, err := hub.Model(ctx, "HuggingFaceTB/SmolLM2-135M-Instruct", hub.Config{})
		if err != nil {
			return err
		}
		codec, err := tokenizer.Load(ctx, dir)
		if err != nil {
			return err
		}
		chats, err := table.Open[conversation](ctx, "chats/*.parquet")
		if err != nil {
			return err
		}
		sequences := data.Map(chats.Stream(table.Config{Shuffle: true}), func(c conversation) (data.Sequence, error) {
			tokens, assistant, err := codec.MarkChat(c.Messages, tokenizer.ChatConfig{})
			s := data.Sequence{Tokens: tokens[:min(len(tokens), 2048)]}
			for i, label := range s.Tokens {
				if !assistant[i] {
					label = data.Ignored
				}
				s.Labels = append(s.Labels, label)
			}
			return s, err
		})
		loader := gallop.PrepareLoader(acc, data.FromStream(sequences, data.PackSequences), data.Config{BatchSize: 8, Workers: 2})

		model, err := llama.Load(ctx, dir, llama.DType(torch.BFloat16), llama.Deferred())
		if err != nil {
			return err
		}
		adapter, err := lora.Add(model, lora.Config{Rank: 16, Alpha: 32})
		if err != nil {
			return err
		}
		opt := optim.NewAdamW(adapter.Parameters(), 2e-4)
		if err := acc.Prepare(ctx, model, opt); err != nil {
			return err
		}
		ckpt := acc.Checkpoints("runs/chat", checkpoint.State{"model": gallop.Trainable(model), "opt": opt, "data": loader})
		if _, err := ckpt.Resume(ctx); err != nil {
			return err
		}
		byTokens := gallop.WeightBy(func(b data.Packed) int { return b.Targets })
		for window, err := range loader.Windows(ctx, 1) {
			if err != nil {
				return err
			}
			if _, err := gallop.TrainStep(ctx, acc, opt, window, model.Loss, byTokens); err != nil {
				return err
			}
			if err := ckpt.Tick(ctx); err != nil {
				return err
			}
		}
		return adapter.Save(ctx, acc, "tuned")
	}))
}

func ExampleModel_Generate() {
	ctx := context.Background()
	dir, err := hub.Model(ctx, "HuggingFaceTB/SmolLM2-135M-Instruct", hub.Config{})
	if err != nil {
		log.Fatal(err)
	}
	codec, err := tokenizer.Load(ctx, dir)
	if err != nil {
		log.Fatal(err)
	}
	model, err := llama.Load(ctx, dir)
	if err != nil {
		log.Fatal(err)
	}
	question := []tokenizer.Message{{Role: "user", Content: "What is the capital of France?"}}
	prompt, err := codec.EncodeChat(question, tokenizer.ChatConfig{GenerationPrompt: true})
	if err != nil {
		log.Fatal(err)
	}
	answers, err := model.Generate(ctx, [][]int{prompt}, llama.GenerateConfig{MaxTokens: 20, Tokenizer: codec, StopTexts: []string{"."}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(answers[0].Text)
	// Output: The capital of France is Paris
}
