// Package llama is the Llama family of language models: Llama 2 and 3, Mistral, Qwen 2 and 3, and SmolLM.
//
// [Load] builds a model from a folder that transformers has saved, such as one from package hub. Its keys are
// transformers' own, so patterns such as "model.layers.*" and "**.q_proj" mean what they mean there:
//
//	dir, err := hub.Model(ctx, "HuggingFaceTB/SmolLM2-135M-Instruct", hub.Config{})
//	model, err := llama.Load(ctx, dir)
//	step, err := gallop.TrainStep(ctx, acc, opt, window, model.Loss)
//	answers, err := model.Generate(ctx, prompts, llama.GenerateConfig{MaxTokens: 100})
//	err = model.Save(ctx, acc, "tuned")
//
// A setting in config.json that this package does not implement is an error that matches
// [errors.ErrUnsupported]. For another architecture, use package torch/export.
package llama
