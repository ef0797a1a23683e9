package vision

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/torch"
)

// MixConfig is the settings of [Mix].
type MixConfig struct {
	// Classes is the number of the model's logits. It is required.
	Classes int
	// MixUp and CutMix are each the α of the Beta(α, α) that gives an image's share, or 0 to leave that method out.
	// 0.2 and 1 are usual. With both, each batch gets one of them, at even odds.
	MixUp, CutMix float64
}

// Mix returns a collator that mixes each normalised image with the one before it in the batch, as torchvision's
// MixUp and CutMix do. MixUp blends the two, and CutMix pastes a box of one into the other. The batch's Label
// becomes float32 probabilities of shape [samples, Classes], which nn.CrossEntropy takes.
//
// Its choices come from the Seed of the batch's first sample.
func Mix(config MixConfig) func([]Sample) (Batch, error) {
	checkRange("Mix's Classes", float64(config.Classes), 1, math.MaxInt32)
	checkRange("Mix's MixUp", config.MixUp, 0, 1e6)
	checkRange("Mix's CutMix", config.CutMix, 0, 1e6)
	return func(samples []Sample) (mixed Batch, err error) {
		mixed = torch.Tidy(func() Batch {
			var batch Batch
			if batch, err = config.stack(samples); err != nil {
				return Batch{}
			}
			return config.draw(batch.Image.Size(2), batch.Image.Size(3), samples[0].Seed).apply(batch)
		})
		return mixed, err
	}
}

// stack gives the labels as probabilities.
func (c MixConfig) stack(samples []Sample) (Batch, error) {
	batch, err := data.Stack[Batch](samples)
	switch {
	case err != nil:
		return batch, err
	case batch.Image == nil || batch.Image.Dim() != 4 || !batch.Image.DType().IsFloatingPoint():
		return batch, errors.New("mixing needs floating-point images of shape [channels height width]: end the transforms with Normalize")
	case samples[0].Seed == 0:
		return batch, errors.New("mixing needs each sample's Seed, or every batch would be mixed alike: set it to random.Uint64() in the dataset's Get")
	}
	for _, sample := range samples {
		if sample.Label < 0 || sample.Label >= c.Classes {
			return batch, fmt.Errorf("cannot mix a sample of class %d, since Classes is %d", sample.Label, c.Classes)
		}
	}
	batch.Label = batch.Label.OneHot(c.Classes).To(torch.Float32)
	return batch, nil
}

// mixture is what is done to one batch.
type mixture struct {
	share  float64 // of each sample in its own row
	pasted *box    // under CutMix
}

func (c MixConfig) draw(height, width int, seed uint64) mixture {
	random := rand.New(rand.NewPCG(seed, 0))
	switch {
	case c.MixUp == 0 && c.CutMix == 0:
		return mixture{share: 1}
	case c.CutMix == 0 || c.MixUp > 0 && random.IntN(2) == 0:
		return mixture{share: beta(c.MixUp, random)}
	}
	half := math.Sqrt(1-beta(c.CutMix, random)) / 2
	span := func(size int) (start, length int) {
		middle, reach := random.IntN(size), int(half*float64(size))
		start = max(0, middle-reach)
		return start, min(size, middle+reach) - start
	}
	var b box
	b.top, b.height = span(height)
	b.left, b.width = span(width)
	return mixture{1 - float64(b.height*b.width)/float64(height*width), &b} // the edges may have cut the box
}

// beta draws from Beta(alpha, alpha), with the operator that torch.distributions uses.
func beta(alpha float64, random *rand.Rand) float64 {
	generator := torch.NewGenerator(torch.CPU, random.Uint64())
	pair := torch.Call("aten::_sample_dirichlet", torch.FromSlice([]float64{alpha, alpha}), generator)
	return torch.ToSlice[float64](pair[0].(*torch.Tensor))[0]
}

// apply may overwrite the batch.
func (m mixture) apply(batch Batch) Batch {
	previous := func(rows *torch.Tensor) *torch.Tensor { return rows.Roll([]int{1}, torch.Arg("dims", []int{0})) }
	mix := func(rows *torch.Tensor) *torch.Tensor {
		return previous(rows).MulScalarInPlace(1 - m.share).AddInPlace(rows.MulScalarInPlace(m.share))
	}
	if m.pasted == nil {
		return Batch{mix(batch.Image), mix(batch.Label)}
	}
	part := m.pasted.of(batch.Image)
	part.CopyInPlace(previous(part))
	return Batch{batch.Image, mix(batch.Label)}
}
