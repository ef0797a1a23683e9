package data

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Ignored is the label of a token that is not trained on, as in PyTorch's cross-entropy.
const Ignored = -100

// Sequence is a sample for a model that predicts the next token.
type Sequence struct {
	Tokens []int
	// Labels has one for each token: that token again, or [Ignored]. They are not shifted. nil trains on all.
	Labels []int
}

// Targets counts the tokens that are trained on. The first never is, since nothing predicts it.
func (s Sequence) Targets() (count int) {
	for i := 1; i < len(s.Tokens); i++ {
		if s.Labels == nil || i < len(s.Labels) && s.Labels[i] != Ignored {
			count++
		}
	}
	return count
}

// Packed is a batch of sequences that lie end to end. Its tensors are int64, of shape [rows, width].
type Packed struct {
	Tokens *torch.Tensor
	// Positions start again from 0 in each sequence.
	Positions *torch.Tensor
	// Labels are not shifted. Each sequence's first is [Ignored], so that no sequence learns to predict the next.
	Labels *torch.Tensor
	// Lengths are those of the sequences, row after row. The padding that ends a row counts as one.
	Lengths []int
	// Targets counts the labels that are not ignored, for gallop.WeightBy.
	Targets int
}

// Allowed returns a mask of shape [rows, 1, width, width] for nn.WithAllowed, in which a token sees only itself and
// the earlier ones of its sequence. Attending to each of the Lengths in turn costs less, as package llama does.
func (p Packed) Allowed() *torch.Tensor {
	if p.Positions == nil {
		native.Fail("Packed.Allowed: the batch has no Positions")
	}
	return torch.Tidy(func() *torch.Tensor {
		columns := torch.Arange(p.Positions.Size(1), p.Positions.Device())
		distance := columns.Unsqueeze(1).Sub(columns)
		return distance.GeScalar(0).LogicalAnd(distance.Le(p.Positions.Unsqueeze(2))).Unsqueeze(1)
	})
}

// PackSequences is a collator that puts a batch's sequences in one row, with no padding. A batch is still so many
// samples, so it works on streams, and gives the loss of the same batch padded.
func PackSequences(samples []Sequence) (Packed, error) {
	for i, s := range samples {
		if err := s.check(); err != nil {
			return Packed{}, badRow(i, "%v", err)
		}
	}
	return PackBins([][]Sequence{samples})
}

// PackBins is a collator for the samples of [Bins]. Each makes a row, padded to the longest with token 0.
func PackBins(bins [][]Sequence) (batch Packed, err error) {
	widths := make([]int, len(bins))
	for i, bin := range bins {
		for _, s := range bin {
			if err := s.check(); err != nil {
				return batch, badRow(i, "%v", err)
			}
			widths[i] += len(s.Tokens)
		}
	}
	if len(bins) == 0 || slices.Max(widths) == 0 {
		return batch, errors.New("there are no sequences to pack")
	}
	width := slices.Max(widths)
	var tokens, positions, labels []int
	add := func(s Sequence) {
		start := len(tokens)
		tokens = append(tokens, s.Tokens...)
		for position := range s.Tokens {
			positions = append(positions, position)
		}
		if s.Labels == nil {
			s.Labels = s.Tokens
		}
		labels = append(labels, s.Labels...)
		labels[start] = Ignored
		batch.Lengths = append(batch.Lengths, len(s.Tokens))
		batch.Targets += s.Targets()
	}
	for i, bin := range bins {
		for _, s := range bin {
			add(s)
		}
		if padding := width - widths[i]; padding > 0 {
			add(Sequence{make([]int, padding), slices.Repeat([]int{Ignored}, padding)})
		}
	}
	batch.Tokens = torch.FromSlice(tokens, len(bins), width)
	batch.Positions = torch.FromSlice(positions, len(bins), width)
	batch.Labels = torch.FromSlice(labels, len(bins), width)
	return batch, nil
}

func (s Sequence) check() error {
	switch {
	case len(s.Tokens) == 0:
		return errors.New("a sequence has no tokens")
	case s.Labels != nil && len(s.Labels) != len(s.Tokens):
		return fmt.Errorf("a sequence has %d tokens and %d labels: give one label for each token, not shifted", len(s.Tokens), len(s.Labels))
	}
	return nil
}
