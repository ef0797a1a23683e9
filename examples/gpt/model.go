package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

const contextSize = 128

// size is the model's dimensions, and its dropout.
type size struct {
	layers, width, heads, tokens int
	dropout                      float64
}

func (s size) check() error {
	switch {
	case min(s.layers, s.width, s.heads) < 1 || s.width%s.heads != 0:
		return errors.New("--layers, --width and --heads must be at least 1, and --width a multiple of --heads")
	case s.tokens < byteTokens || s.tokens > maxTokens:
		return fmt.Errorf("--vocabulary must be from %d to %d", byteTokens, maxTokens)
	case !(s.dropout >= 0 && s.dropout < 1):
		return errors.New("--dropout must be at least 0 and below 1")
	}
	return nil
}

type gpt struct {
	Tokens, Positions *nn.Embedding
	Drop              *nn.Dropout
	Blocks            []*block
	Norm              *nn.LayerNorm
	Head              *nn.Linear
	Words             *torch.Tensor `nn:",buffer"` // what each token stands for, or nil if they are bytes
}

type block struct {
	Norm1    *nn.LayerNorm
	QKV, Out *nn.Linear
	Norm2    *nn.LayerNorm
	Up, Down *nn.Linear
	Drop     *nn.Dropout

	headSize int
}

func (s size) newGPT() *gpt {
	width := s.width
	m := &gpt{
		Tokens: nn.NewEmbedding(s.tokens, width), Positions: nn.NewEmbedding(contextSize, width),
		Drop: nn.NewDropout(s.dropout), Norm: nn.NewLayerNorm(width), Head: nn.NewLinear(width, s.tokens, nn.WithBias(false)),
	}
	for range s.layers {
		m.Blocks = append(m.Blocks, &block{
			Norm1: nn.NewLayerNorm(width), QKV: nn.NewLinear(width, 3*width), Out: nn.NewLinear(width, width),
			Norm2: nn.NewLayerNorm(width), Up: nn.NewLinear(width, 4*width), Down: nn.NewLinear(4*width, width),
			Drop: nn.NewDropout(s.dropout), headSize: width / s.heads,
		})
	}
	nn.InitNormal(m.Tokens.Weight, 0, 0.05)
	nn.InitNormal(m.Positions.Weight, 0, 0.05)
	m.Head.Weight = m.Tokens.Weight // tied: trained once, and saved once
	return m
}

// Forward maps [batch, length] tokens to the logits of each next one.
func (m *gpt) Forward(tokens *torch.Tensor) *torch.Tensor {
	x := m.Drop.Forward(m.Tokens.Forward(tokens).Add(m.Positions.Weight.Narrow(0, 0, tokens.Size(1))))
	for _, b := range m.Blocks {
		x = torch.Tidy(func() *torch.Tensor { return b.Forward(x) }) // frees what backward does not need
	}
	return m.Head.Forward(m.Norm.Forward(x))
}

// Forward takes its sizes from the tensors, since under tensor parallelism a rank has only some heads.
func (b *block) Forward(x *torch.Tensor) *torch.Tensor {
	batch, length := x.Size(0), x.Size(1)
	qkv := b.QKV.Forward(b.Norm1.Forward(x)).View(batch, length, -1, b.headSize).Transpose(1, 2).Chunk(3, 1)
	mixed := nn.Attention(qkv[0], qkv[1], qkv[2], nn.WithCausal(true)).Transpose(1, 2).Reshape(batch, length, -1)
	x = x.Add(b.Drop.Forward(b.Out.Forward(mixed)))
	return x.Add(b.Drop.Forward(b.Down.Forward(b.Up.Forward(b.Norm2.Forward(x)).GELU())))
}

// generate continues a prompt by count bytes, and leaves out what a terminal could not show.
func (m *gpt) generate(v *vocabulary, prompt string, count int, temperature float64, device torch.Device) string {
	text := []byte(cmp.Or(prompt, "\n"))
	tokens, end := v.encode(text), len(text)+count
	torch.NoGrad(func() {
		for len(text) < end {
			torch.Scope(func() {
				recent := torch.FromSlice(tokens[max(0, len(tokens)-contextSize):]).To(device, torch.Int64)
				logits := m.Forward(recent.Unsqueeze(0)).Index(0, -1)
				next := int16(logits.DivScalar(temperature).Softmax(0).Multinomial(1).Item())
				tokens = append(tokens, next)
				text = append(text, v.words[next]...)
			})
		}
	})
	return strings.Map(func(r rune) rune {
		if r == unicode.ReplacementChar || !unicode.IsPrint(r) && r != '\n' && r != '\t' {
			return -1
		}
		return r
	}, string(text[:end]))
}
