package llama_test

import (
	"context"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/hub"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

func TestSamplingDrawsTransformersTokens(t *testing.T) {
	dir := t.TempDir()
	py := inTransformers(t, dir, tiny(t, `"eos_token_id": null`))
	model, prompts := load(t, dir), promptsOf(6, 2, 11)
	for arguments, config := range map[string]llama.GenerateConfig{
		"do_sample=True, temperature=0.7, top_k=0":                    {Temperature: 0.7},
		"do_sample=True, top_k=5":                                     {Temperature: 1, TopK: 5},
		"do_sample=True, top_k=0, top_p=0.6":                          {Temperature: 1, TopP: 0.6},
		"do_sample=True, top_k=99, top_p=1e-9":                        {Temperature: 1, TopK: 99, TopP: 1e-9},
		"do_sample=True, top_k=20, top_p=0.9, repetition_penalty=1.5": {Temperature: 1, TopK: 20, TopP: 0.9, RepetitionPenalty: 1.5},
		"do_sample=False, repetition_penalty=3.0":                     {RepetitionPenalty: 3},
	} {
		py.Run(`
			ids = torch.tensor([p[:1] * (11 - len(p)) + p for p in prompts])
			mask = torch.tensor([[0] * (11 - len(p)) + [1] * len(p) for p in prompts])
			torch.manual_seed(5)
			drawn = model.eval().generate(ids, attention_mask=mask, max_new_tokens=25, `+arguments+`)[:, 11:].tolist()`, oracle.Vars{"prompts": prompts})
		var want [][]int
		py.Decode("drawn", &want)
		config.MaxTokens = 25
		config.Generator = torch.NewGenerator(torch.CPU, 5)
		assert.Equal(t, want, generate(t, model, prompts, config), arguments)
	}
}

// The prompts are longer than one pass reads, and the completions than the cache's first size.
func TestTheCacheGivesWhatWholePassesDo(t *testing.T) {
	for _, changes := range []string{`"rope_theta": 100`, `"model_type": "mistral", "sliding_window": 30`} {
		model, prompts := random(t, changes+`, "max_position_embeddings": 2000`), promptsOf(1100, 4)
		completions := generate(t, model, prompts, llama.GenerateConfig{MaxTokens: 300, StopTokens: []int{}})
		for i, prompt := range prompts {
			all := slices.Concat(prompt, completions[i])
			logits := model.Forward(torch.FromSlice(all, 1, len(all))).Select(0, 0).Narrow(0, len(prompt)-1, 300)
			chosen := logits.Gather(1, torch.FromSlice(completions[i], 300, 1))
			oracle.Close(t, logits.Amax(torch.Dim(1), torch.KeepDim()), chosen, 1e-4)
		}
	}
}

func TestEachRowStopsByItself(t *testing.T) {
	model, prompts := random(t, ""), promptsOf(60, 5, 8, 9)
	free := generate(t, model, prompts, llama.GenerateConfig{StopTokens: []int{}})
	assert.Equal(t, []int{4, 59, 56, 55}, []int{len(free[0]), len(free[1]), len(free[2]), len(free[3])}, "up to the context")

	streamed := make([][]int, len(prompts))
	stop := free[2][slices.IndexFunc(free[2], func(token int) bool {
		return !slices.Contains(slices.Concat(free[0], free[1][:3], free[3][:9]), token)
	})]
	completions, err := model.Generate(t.Context(), prompts, llama.GenerateConfig{MaxTokens: 9, StopTokens: []int{stop}, Stream: func(d llama.Delta) bool {
		streamed[d.Prompt] = append(streamed[d.Prompt], d.Token)
		return d.Prompt != 1 || len(streamed[1]) < 3
	}})
	require.NoError(t, err)
	want := []llama.Completion{
		{Tokens: free[0], Truncated: true}, {Tokens: free[1][:3]}, {Tokens: free[2][:slices.Index(free[2], stop)+1]}, {Tokens: free[3][:9], Truncated: true},
	}
	assert.Equal(t, want, completions)
	for i := range want {
		assert.Equal(t, want[i].Tokens, streamed[i])
	}
}

func TestGoroutinesGenerateAtOnceAndLeaveNoTensors(t *testing.T) {
	model, prompts, config := random(t, ""), promptsOf(5, 8), llama.GenerateConfig{MaxTokens: 30}
	nn.Eval(model)
	want := generate(t, model, prompts, config)
	native.Collect()
	before := torch.LiveTensors()
	var all sync.WaitGroup
	for range 6 {
		all.Go(func() { assert.Equal(t, want, generate(t, model, prompts, config)) })
	}
	all.Wait()
	assert.LessOrEqual(t, torch.LiveTensors(), before)
	assert.False(t, model.Training())
}

func TestGenerationRefusesAndEnds(t *testing.T) {
	model := random(t, "")
	for message, config := range map[string]llama.GenerateConfig{
		"cannot be negative": {MaxTokens: -1}, "must be finite": {Temperature: math.NaN()}, "TopP is 2": {Temperature: 1, TopP: 2},
		"need a Temperature": {TopK: 3}, "need a Tokenizer": {StopTexts: []string{"x"}},
	} {
		_, err := model.Generate(t.Context(), promptsOf(3), config)
		assert.ErrorContains(t, err, message)
	}
	for message, prompt := range map[string][]int{"prompt 1 has no tokens": nil, "leaves no room": make([]int, 64), "knows only 50": {3, 50}} {
		_, err := model.Generate(t.Context(), [][]int{{1}, prompt}, llama.GenerateConfig{})
		assert.ErrorContains(t, err, message)
	}

	ctx, cancel := context.WithCancel(t.Context())
	completions, err := model.Generate(ctx, promptsOf(3), llama.GenerateConfig{StopTokens: []int{}, Stream: func(llama.Delta) bool {
		cancel()
		return true
	}})
	assert.ErrorIs(t, err, context.Canceled)
	assert.Len(t, completions[0].Tokens, 1)

	model.LMHead.Weight.Detach().SetIndex(math.NaN(), 7, 0)
	_, err = model.Generate(t.Context(), promptsOf(3), llama.GenerateConfig{})
	assert.ErrorContains(t, err, "logits are not finite")
	assert.True(t, model.Training())
}

func TestSlowSmolLM2(t *testing.T) {
	dir, err := hub.Model(t.Context(), "HuggingFaceTB/SmolLM2-135M-Instruct", hub.Config{})
	require.NoError(t, err)
	codec, err := tokenizer.Load(t.Context(), dir)
	require.NoError(t, err)
	model := load(t, dir)
	questions := []string{"What is the capital of France?", "Write 'good morning, my friend' in Russian and in Japanese, please.", "Count to ten."}
	var prompts [][]int
	for _, q := range questions {
		prompt, err := codec.EncodeChat([]tokenizer.Message{{Role: "user", Content: q}}, tokenizer.ChatConfig{GenerationPrompt: true})
		require.NoError(t, err)
		prompts = append(prompts, prompt)
	}
	py := oracle.Run(t, `
		import transformers
		codec = transformers.AutoTokenizer.from_pretrained(folder)
		model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
		inputs = [codec.apply_chat_template([{"role": "user", "content": q}], add_generation_prompt=True, return_tensors="pt") for q in questions]
		texts = [codec.decode(model.generate(**x, max_new_tokens=32, do_sample=False)[0, x.input_ids.size(1):], skip_special_tokens=True) for x in inputs]
		with torch.no_grad():
			logits = model(**inputs[1]).logits
		del model`, oracle.Vars{"folder": dir, "questions": questions})
	logits := model.Forward(torch.FromSlice(prompts[1], 1, len(prompts[1]))).Detach()
	t.Log("largest difference in the logits:", logits.Sub(py.Tensor("logits")).Abs().Max().Item(), "of", logits.Abs().Max().Item())
	oracle.Close(t, py.Tensor("logits"), logits, 2e-4)

	var want []string
	py.Decode("texts", &want)
	// The first stop text spans tokens, and the second begins often but never comes.
	for _, stops := range [][]string{nil, {"tal of Fr", " is not so"}} {
		streamed := make([]string, len(prompts))
		config := llama.GenerateConfig{MaxTokens: 32, Tokenizer: codec, StopTexts: stops, Stream: func(d llama.Delta) bool {
			streamed[d.Prompt] += d.Text
			return true
		}}
		completions, err := model.Generate(t.Context(), prompts, config)
		require.NoError(t, err)
		if stops != nil {
			require.Contains(t, want[0], stops[0])
			want[0], _, _ = strings.Cut(want[0], stops[0])
		}
		for i, c := range completions {
			assert.Equal(t, want[i], c.Text)
		}
		assert.Equal(t, want, streamed)
		assert.False(t, completions[0].Truncated)
	}
}
