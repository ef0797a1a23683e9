package combinations

import (
	"context"
	"path/filepath"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/parallel"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/export"
	"github.com/gallop-ml/gallop/torch/nn"
)

const (
	vocabulary = 23
	width      = 24
	hidden     = 37 // which ranks cannot share equally
)

// A subject is a model of two blocks, with what the program must know to use any feature on it.
type subject struct {
	model any
	loss  func(data.Packed) *torch.Tensor
	// blocks is a pattern. up and down are the paths of two layers in the first block.
	blocks, up, down string
	// plans split every block, and narrowPlans leave out up and down.
	plans, narrowPlans []parallel.Plan
}

func newSubject(ctx context.Context, fs features, fixtures string) (subject, error) {
	switch {
	case fs.has(llamaModel):
		return loadLlama(ctx, fs, fixtures)
	case fs.has(exported):
		return loadExported(ctx, fs, fixtures)
	}
	build := func() *tiny { return newTiny(fs.has(syncNorm)) }
	if fs.has(deferred) {
		model := nn.Defer(build)
		return tinySubject(model, model.forward), nil
	}
	model := build()
	return tinySubject(model, model.forward), nil
}

func (s subject) linear(path string) (layer *nn.Linear) {
	for _, module := range nn.Match(s.model, path) {
		layer = module.(*nn.Linear)
	}
	return layer
}

// tiny has a tied output layer. The exported model is the same, in Python.
type tiny struct {
	Embed  *nn.Embedding
	Blocks []*block
	Head   *nn.Linear
}

type block struct {
	nn.Hooks
	Norm     nn.Layer
	Up, Down *nn.Linear
}

func newTiny(batchNorm bool) *tiny {
	n := &tiny{Embed: nn.NewEmbedding(vocabulary, width), Head: nn.NewLinear(width, vocabulary)}
	nn.InitNormal(n.Embed.Weight, 0, 0.3)
	n.Head.Weight = n.Embed.Weight
	for range 2 {
		b := &block{Norm: nn.NewLayerNorm(width), Up: nn.NewLinear(width, hidden), Down: nn.NewLinear(hidden, width)}
		if batchNorm {
			b.Norm = nn.NewBatchNorm(width)
		}
		n.Blocks = append(n.Blocks, b)
	}
	return n
}

func (n *tiny) forward(tokens *torch.Tensor) *torch.Tensor {
	x := n.Embed.Forward(tokens)
	for _, b := range n.Blocks {
		x = b.Run(x, b.forward)
	}
	return n.Head.Forward(x)
}

func (b *block) forward(x *torch.Tensor) *torch.Tensor {
	return x.Add(b.Down.Forward(b.Up.Forward(b.Norm.Forward(x)).Tanh()))
}

func tinySubject(model any, forward nn.Func) subject {
	return subject{
		model:  model,
		loss:   func(b data.Packed) *torch.Tensor { return nextTokenLoss(forward(b.Tokens.View(-1)), b) },
		blocks: "blocks.*", up: "blocks.0.up", down: "blocks.0.down",
		plans:       []parallel.Plan{parallel.Column("blocks.*.up"), parallel.Row("blocks.*.down")},
		narrowPlans: []parallel.Plan{parallel.Column("blocks.1.up"), parallel.Row("blocks.1.down")},
	}
}

func nextTokenLoss(logits *torch.Tensor, b data.Packed) *torch.Tensor {
	return nn.CrossEntropy(logits, b.Labels.View(-1).Pad([]int{-1, 1}, torch.Arg("value", float64(data.Ignored))))
}

func loadExported(ctx context.Context, fs features, fixtures string) (subject, error) {
	archive := "LayerNorm.pt2"
	if fs.has(syncNorm) {
		archive = "BatchNorm1d.pt2"
	}
	var options []export.Option
	if fs.has(deferred) {
		options = append(options, export.Deferred())
	}
	model, err := export.Load(ctx, filepath.Join(fixtures, archive), options...)
	if err != nil {
		return subject{}, err
	}
	return tinySubject(model, func(tokens *torch.Tensor) *torch.Tensor { return model.Forward(tokens).Get("output") }), nil
}

// normalisedLlama is a head of one's own, since the family has no batch norm.
type normalisedLlama struct {
	Decoder *llama.Decoder `nn:"model"`
	Norm    *nn.BatchNorm
	LMHead  *nn.Linear
}

func (m *normalisedLlama) loss(b data.Packed) *torch.Tensor {
	return nextTokenLoss(m.LMHead.Forward(m.Norm.Forward(m.Decoder.Forward(b).View(-1, width))), b)
}

func loadLlama(ctx context.Context, fs features, fixtures string) (subject, error) {
	var options []llama.Option
	if fs.has(deferred) {
		options = append(options, llama.Deferred())
	}
	model, err := llama.Load(ctx, filepath.Join(fixtures, "llama"), options...)
	if err != nil {
		return subject{}, err
	}
	const attentionPlans = 3
	s := subject{
		model: model, loss: model.Loss,
		blocks: "model.layers.*", up: "model.layers.0.mlp.up_proj", down: "model.layers.0.mlp.down_proj",
		plans: model.Plans(), narrowPlans: model.Plans()[:attentionPlans],
	}
	if fs.has(syncNorm) {
		own := &normalisedLlama{model.Decoder, nn.NewBatchNorm(width), model.LMHead}
		s.model = own
		s.loss = own.loss
	}
	return s, nil
}
