package main

import (
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
	"github.com/gallop-ml/gallop/torch/nn"
)

// GPT2 has the key names of transformers' GPT2LMHeadModel. Its output layer is its token embedding.
type GPT2 struct {
	Tokens    *nn.Embedding `nn:"wte"`
	Positions *nn.Embedding `nn:"wpe"`
	Drop      *nn.Dropout
	Blocks    []*Block      `nn:"h"`
	Norm      *nn.LayerNorm `nn:"ln_f"`
}

// Block is attention and then an MLP, each on a normalised input and added to it.
type Block struct {
	AttentionNorm *nn.LayerNorm `nn:"ln_1"`
	Attention     *Attention    `nn:"attn"`
	MLPNorm       *nn.LayerNorm `nn:"ln_2"`
	MLP           *MLP
	Drop          *nn.Dropout
}

// Attention is causal self-attention.
type Attention struct {
	nn.Mode
	In      *Dense `nn:"c_attn"`
	Out     *Dense `nn:"c_proj"`
	heads   int
	dropout float64
}

// MLP widens each position and narrows it again.
type MLP struct {
	In  *Dense `nn:"c_fc"`
	Out *Dense `nn:"c_proj"`
}

// Dense is a linear layer whose weight is [in, out], as GPT-2's files have it.
type Dense struct{ Weight, Bias *torch.Tensor }

// newGPT2 returns a model whose weights have yet to be loaded.
func newGPT2(c config) *GPT2 {
	norm := func() *nn.LayerNorm { return nn.NewLayerNorm(c.Width, nn.WithEps(c.Epsilon)) }
	dense := func(in, out int) *Dense {
		return &Dense{nn.NewParameter(torch.Empty([]int{in, out})), nn.NewParameter(torch.Empty([]int{out}))}
	}
	m := &GPT2{
		Tokens:    nn.NewEmbedding(c.VocabSize, c.Width),
		Positions: nn.NewEmbedding(c.Positions, c.Width),
		Drop:      nn.NewDropout(c.EmbeddingDropout),
		Norm:      norm(),
	}
	for range c.Layers {
		m.Blocks = append(m.Blocks, &Block{
			AttentionNorm: norm(),
			Attention:     &Attention{In: dense(c.Width, 3*c.Width), Out: dense(c.Width, c.Width), heads: c.Heads, dropout: c.AttentionDropout},
			MLPNorm:       norm(),
			MLP:           &MLP{dense(c.Width, c.Inner), dense(c.Inner, c.Width)},
			Drop:          nn.NewDropout(c.ResidualDropout),
		})
	}
	return m
}

// Forward maps tokens of shape [batch, length] to logits of shape [batch, length, vocabulary].
func (m *GPT2) Forward(tokens *torch.Tensor) *torch.Tensor {
	return torch.Tidy(func() *torch.Tensor {
		positions := torch.Arange(tokens.Size(1), tokens.Device())
		x := m.Drop.Forward(m.Tokens.Forward(tokens).Add(m.Positions.Forward(positions)))
		for _, block := range m.Blocks {
			x = torch.Tidy(func() *torch.Tensor { return block.Forward(x) })
		}
		return m.Norm.Forward(x).MatMul(m.Tokens.Weight.Transpose(0, 1))
	})
}

// Forward keeps the shape [batch, length, width].
func (b *Block) Forward(x *torch.Tensor) *torch.Tensor {
	x = x.Add(b.Drop.Forward(b.Attention.Forward(b.AttentionNorm.Forward(x))))
	return x.Add(b.Drop.Forward(b.MLP.Forward(b.MLPNorm.Forward(x))))
}

// Forward keeps the shape [batch, length, width].
func (a *Attention) Forward(x *torch.Tensor) *torch.Tensor {
	batch, length := x.Size(0), x.Size(1)
	qkv := a.In.Forward(x).View(batch, length, 3, a.heads, -1).Permute(2, 0, 3, 1, 4).Unbind(0)
	dropout := 0.0
	if a.Training() {
		dropout = a.dropout
	}
	y := nn.Attention(qkv[0], qkv[1], qkv[2], nn.WithCausal(true), nn.WithDropout(dropout))
	return a.Out.Forward(y.Transpose(1, 2).Reshape(batch, length, -1))
}

// Forward keeps the shape [batch, length, width].
func (m *MLP) Forward(x *torch.Tensor) *torch.Tensor {
	return m.Out.Forward(m.In.Forward(x).GELU(torch.Arg("approximate", "tanh")))
}

// Forward maps [batch, length, in] to [batch, length, out].
func (d *Dense) Forward(x *torch.Tensor) *torch.Tensor {
	return aten.Linear(x, d.Weight.Transpose(0, 1), torch.Arg("bias", d.Bias))
}
