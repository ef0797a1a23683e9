package llama

import (
	"encoding/json"
	"slices"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/parallel"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Model predicts the next token. It starts in training mode, as Gallop's models do.
type Model struct {
	nn.Mode
	Decoder *Decoder `nn:"model"`
	LMHead  *nn.Linear

	config *config
	// settings are the folder's JSON files by name, with all that they hold, for Save.
	settings   map[string]map[string]json.RawMessage
	stopTokens []int
}

// Decoder is the model without its output layer. To put another head on it, make it a field of your own model.
type Decoder struct {
	EmbedTokens *nn.Embedding
	Layers      []*Block
	Norm        *Norm
	// Rotary is exported only for package nn to find its buffer, and is not for programs.
	Rotary *rotary
}

// build leaves the matrices unset, and draws nothing.
func build(c *config, dtype torch.DType) *Model {
	b := builder{c, dtype}
	embedding := []nn.Option{nn.WithDevice(torch.Meta)}
	if c.Padding != nil { // whose row, as in transformers, learns only through a tied output layer
		embedding = append(embedding, nn.WithPaddingIndex(*c.Padding))
	}
	d := &Decoder{EmbedTokens: nn.NewEmbedding(c.Vocabulary, c.Width, embedding...), Rotary: newRotary(c.rope, c.HeadSize)}
	d.EmbedTokens.Weight = b.matrix(c.Vocabulary, c.Width)
	for layer := range c.Layers {
		d.Layers = append(d.Layers, b.block(layer))
	}
	d.Norm = b.norm(c.Width)
	m := &Model{Decoder: d, config: c, stopTokens: c.End}
	if c.Tied {
		m.LMHead = &nn.Linear{Weight: d.EmbedTokens.Weight}
	} else {
		m.LMHead = b.linear(c.Width, c.Vocabulary, false)
	}
	return m
}

// VocabularySize returns the number of logits for each position, which may exceed the tokenizer's size.
func (m *Model) VocabularySize() int { return m.Decoder.EmbedTokens.Weight.Size(0) }

// ContextLength returns the length of the longest sequence that the model was made for.
func (m *Model) ContextLength() int { return m.config.context() }

// Plans divides each block among the ranks of a tensor group, for parallel.Split. The group can have at most as many
// ranks as the model has key and value heads. The embedding and the output layer stay whole.
func (m *Model) Plans() []parallel.Plan {
	const attention, mlp = "model.layers.*.self_attn.", "model.layers.*.mlp."
	c := m.config
	queryGroup := c.HeadSize * c.Heads / *c.KeyValueHeads // the features of the queries that share a key
	plans := []parallel.Plan{
		parallel.Column(attention + "q_proj").InMultiplesOf(queryGroup),
		parallel.Column(attention + "{k,v}_proj").InMultiplesOf(c.HeadSize),
		parallel.Row(attention + "o_proj").InMultiplesOf(queryGroup),
		parallel.Column(mlp + "{gate,up}_proj"),
		parallel.Row(mlp + "down_proj"),
	}
	if m.Decoder.Layers[0].SelfAttn.QNorm != nil {
		plans = append(plans, parallel.Between(attention+"{q,k}_norm"))
	}
	return plans
}

// Forward maps tokens of shape [rows, length] to logits of shape [rows, length, vocabulary]. Each row is one
// sequence. Any padding goes on the right, where no token sees it.
func (m *Model) Forward(tokens *torch.Tensor) *torch.Tensor {
	return torch.Tidy(func() *torch.Tensor { return m.LMHead.Forward(m.Decoder.Forward(data.Packed{Tokens: tokens})) })
}

// Loss returns the mean cross-entropy of a batch's labels, each predicted from the tokens before it. It never holds
// all the logits. The batch is as for [Decoder.Forward].
func (m *Model) Loss(batch data.Packed) *torch.Tensor {
	if batch.Labels == nil {
		native.Fail("llama: the batch has no Labels")
	}
	return torch.Tidy(func() *torch.Tensor {
		states := m.Decoder.Forward(batch)
		next := batch.Labels.Pad([]int{-1, 1}, torch.Arg("value", float64(data.Ignored)))
		return nn.LinearCrossEntropy(m.LMHead, states, next)
	})
}

// Forward returns the last hidden states, of shape [rows, length, width]. A token sees only its own sequence. In a
// batch with neither Positions nor Lengths, each row is one sequence.
func (d *Decoder) Forward(batch data.Packed) *torch.Tensor {
	checkBatch(batch)
	return torch.Tidy(func() *torch.Tensor {
		positions := batch.Positions
		if positions == nil {
			positions = torch.Arange(batch.Tokens.Size(1), batch.Tokens.Device()).Unsqueeze(0)
		}
		return d.run(batch.Tokens, positions, sequences(slices.Clone(batch.Lengths)))
	})
}

func checkBatch(batch data.Packed) {
	if batch.Tokens == nil {
		native.Fail("llama: the batch has no Tokens")
	}
	shape := batch.Tokens.Shape()
	switch {
	case len(shape) != 2 || batch.Tokens.Numel() == 0:
		native.Fail("llama: the tokens have shape %v, and must be [rows, length] with at least one of each", shape)
	case (batch.Positions == nil) != (batch.Lengths == nil):
		native.Fail("llama: a batch has both Positions and Lengths, as data.PackSequences makes it, or neither")
	case batch.Positions == nil:
		return
	case !slices.Equal(batch.Positions.Shape(), shape):
		native.Fail("llama: the tokens have shape %v, but their positions %v", shape, batch.Positions.Shape())
	}
	total := 0
	for _, length := range batch.Lengths {
		if length < 1 || total%shape[1]+length > shape[1] {
			native.Fail("llama: the batch's Lengths, %v, do not fill rows of %d tokens", batch.Lengths, shape[1])
		}
		total += length
	}
	if total != shape[0]*shape[1] {
		native.Fail("llama: the batch's Lengths add up to %d, but it has %d tokens", total, shape[0]*shape[1])
	}
}

// run leaves its temporaries to the caller's scope.
func (d *Decoder) run(tokens, positions *torch.Tensor, past history) *torch.Tensor {
	x := d.EmbedTokens.Forward(tokens)
	cos, sin := d.Rotary.angles(positions, x.DType())
	for _, block := range d.Layers {
		input := x
		x = block.forward(input, cos, sin, past)
		input.Free()
	}
	return d.Norm.Forward(x)
}
