package llama

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// GenerateConfig is the settings of [Model.Generate]. The zero value takes the likeliest token each time, until the
// model ends its text. Of the model's generation_config.json, only the end tokens apply.
type GenerateConfig struct {
	// MaxTokens limits each completion. The model's context always does.
	MaxTokens int

	// Temperature divides the logits, from which tokens are then drawn. 0 takes the likeliest instead.
	Temperature float64
	// TopK draws only from that many of the likeliest tokens, and TopP from the fewest whose probabilities reach it.
	TopK int
	TopP float64
	// RepetitionPenalty, if above 1, makes the tokens less likely that a prompt and its completion already have.
	RepetitionPenalty float64
	// Generator is the source of the draws, on the model's device. nil is that device's default one.
	Generator *torch.Generator

	// StopTokens end a completion. nil means the model's end tokens, and an empty slice none.
	StopTokens []int
	// StopTexts end a completion too, whose text is cut before the first. They need a Tokenizer.
	StopTexts []string
	// Tokenizer, if set, gives completions their text, which has no special tokens.
	Tokenizer *tokenizer.Tokenizer
	// Stream, if set, is told of each token at once, and returns false to end that completion.
	Stream func(Delta) bool
}

// Delta is what one step adds to a completion.
type Delta struct {
	Prompt int // the index of its prompt
	Token  int
	// Text is held back while it may be half a character or the start of a stop text. The last delta has the rest,
	// unless Stream itself has ended the completion.
	Text string
}

// Completion is how the model went on from a prompt.
type Completion struct {
	Tokens []int // with the token that stopped it, if one did
	Text   string
	// Truncated means that it was ended by MaxTokens or the model's context, and not by a stop rule.
	Truncated bool
}

// Generate continues prompts of any lengths together, with a cache of keys and values. Each gets the tokens that it
// would get alone, apart from rounding and the order of random draws. After an error, the completions are as far as they came.
//
// A model in training mode is switched to evaluation for the call. After nn.Eval, any number of goroutines may
// generate at once, unless the model is sharded or split. Then all ranks must make the same call, or under FSDP their
// own calls inside Accelerator.Join.
func (m *Model) Generate(ctx context.Context, prompts [][]int, config GenerateConfig) ([]Completion, error) {
	if config.StopTokens == nil {
		config.StopTokens = m.stopTokens
	}
	completions := make([]Completion, len(prompts))
	err := attempt.InScope(func() (err error) {
		if err := errors.Join(config.check(), m.checkPrompts(prompts)); err != nil || len(prompts) == 0 {
			return err
		}
		if m.Training() {
			nn.Eval(m)
			defer nn.Train(m)
		}
		g := m.newGeneration(prompts, config, completions)
		defer g.cache.free()
		torch.NoGrad(func() {
			for err == nil && len(g.rows) > 0 {
				err = attempt.InScope(func() error { return g.step(ctx) })
			}
		})
		return err
	})
	if err != nil {
		return completions, fmt.Errorf("llama: generating: %w", err)
	}
	return completions, nil
}

func (c GenerateConfig) check() error {
	switch {
	case c.MaxTokens < 0 || c.TopK < 0:
		return errors.New("MaxTokens and TopK cannot be negative")
	case !(c.Temperature >= 0 && c.RepetitionPenalty >= 0) || math.IsInf(c.Temperature+c.RepetitionPenalty, 0):
		return errors.New("the Temperature and the RepetitionPenalty must be finite, and cannot be negative")
	case !(c.TopP >= 0 && c.TopP <= 1):
		return fmt.Errorf("TopP is %v, and must be from 0 to 1", c.TopP)
	case c.Temperature == 0 && (c.TopK > 0 || c.TopP > 0):
		return errors.New("TopK and TopP need a Temperature, such as 1: without one, no token is drawn")
	case len(c.StopTexts) > 0 && c.Tokenizer == nil:
		return errors.New("StopTexts need a Tokenizer")
	case slices.Contains(c.StopTexts, ""):
		return errors.New("a stop text is empty")
	}
	return nil
}

func (m *Model) checkPrompts(prompts [][]int) error {
	for i, prompt := range prompts {
		switch {
		case len(prompt) == 0:
			return fmt.Errorf("prompt %d has no tokens", i)
		case len(prompt) >= m.ContextLength():
			return fmt.Errorf("prompt %d has %d tokens, which leaves no room in the model's context of %d", i, len(prompt), m.ContextLength())
		case slices.Min(prompt) < 0 || slices.Max(prompt) >= m.VocabularySize():
			return fmt.Errorf("prompt %d has tokens from %d to %d, but the model knows only %d: use its own tokenizer", i, slices.Min(prompt), slices.Max(prompt), m.VocabularySize())
		}
	}
	return nil
}

// generation is one call of Generate.
type generation struct {
	GenerateConfig
	model  *Model
	device torch.Device
	cache  *cache
	rows   []*row // those that go on, in the cache's order
}

// row is one prompt and its completion.
type row struct {
	*Completion
	index   int
	tokens  []int // padding, prompt and completion
	padding int
	text    *transcript // nil without a tokenizer
}

func (m *Model) newGeneration(prompts [][]int, config GenerateConfig, completions []Completion) *generation {
	layers := len(m.Decoder.Layers)
	g := &generation{GenerateConfig: config, model: m, device: m.Decoder.Rotary.FrequencyBits.Device()}
	g.cache = &cache{keys: make(tensors, layers), values: make(tensors, layers)}
	longest := len(slices.MaxFunc(prompts, func(a, b []int) int { return len(a) - len(b) }))
	padding := make([]int, len(prompts))
	for i, prompt := range prompts {
		padding[i] = longest - len(prompt)
		// Padding repeats a token of the prompt, so that a repetition penalty need not tell them apart.
		r := &row{Completion: &completions[i], index: i, tokens: append(slices.Repeat(prompt[:1], padding[i]), prompt...), padding: padding[i]}
		if config.Tokenizer != nil {
			r.text = newTranscript(config.Tokenizer, prompt, config.StopTexts)
		}
		g.rows = append(g.rows, r)
	}
	if slices.Max(padding) > 0 {
		g.cache.padding = torch.FromSlice(padding).To(g.device).Keep()
	}
	return g
}

// promptChunk is how many tokens of the prompts are read in one pass, which bounds its masks and activations.
const promptChunk = 1024

// step makes one pass. Unless the prompts have more to read, it adds a token to each row.
func (g *generation) step(ctx context.Context) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	start, total := g.cache.length, len(g.rows[0].tokens)
	end := min(total, start+promptChunk)
	var positions []int
	for _, r := range g.rows {
		for place := start; place < end; place++ {
			positions = append(positions, max(0, place-r.padding))
		}
	}
	states := g.model.Decoder.run(g.tokens(start, end), torch.FromSlice(positions, len(g.rows), end-start).To(g.device), g.cache)
	g.cache.length = end
	if end < total {
		return nil
	}
	next, err := g.choose(g.model.LMHead.Forward(states.Select(1, -1)).To(torch.Float32))
	if err != nil {
		return err
	}
	return g.advance(next)
}

func (g *generation) tokens(start, end int) *torch.Tensor {
	var tokens []int
	for _, r := range g.rows {
		tokens = append(tokens, r.tokens[start:end]...)
	}
	return torch.FromSlice(tokens, len(g.rows), end-start).To(g.device)
}

// advance gives each row its token, and drops the rows that have ended.
func (g *generation) advance(next []int) error {
	var going []*row
	var places []int
	for place, r := range g.rows {
		ended, err := g.add(r, next[place])
		if err != nil {
			return err
		}
		if !ended {
			going = append(going, r)
			places = append(places, place)
		}
	}
	if len(going) > 0 && len(going) < len(g.rows) {
		g.cache.keepRows(torch.FromSlice(places).To(g.device))
	}
	g.rows = going
	return nil
}

func (g *generation) add(r *row, token int) (ended bool, err error) {
	r.tokens = append(r.tokens, token)
	r.Tokens = append(r.Tokens, token)
	stopped := slices.Contains(g.StopTokens, token)
	full := len(r.Tokens) == g.MaxTokens || len(r.tokens)-r.padding == g.model.ContextLength()
	delta := Delta{Prompt: r.index, Token: token}
	if r.text != nil {
		if !stopped {
			err = r.text.add(token)
		}
		delta.Text = r.text.release(stopped || full)
		stopped = stopped || r.text.stopped
	}
	if err == nil && g.Stream != nil && !g.Stream(delta) {
		stopped = true
	}
	r.Truncated = full && !stopped
	if r.text != nil {
		r.text.release(stopped)
		r.Text = r.text.String()
	}
	return stopped || full, err
}
