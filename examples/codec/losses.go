package main

import (
	"math"

	"github.com/gallop-ml/gallop/amp"
	"github.com/gallop-ml/gallop/data/audio"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// The weights of the losses, beside the mel loss's 1.
const (
	waveformWeight    = 30
	adversarialWeight = 0.1
	featureWeight     = 1
	penaltyWeight     = 1
)

// losses are the terms of one model's loss, by the names under which they are logged.
type losses map[string]*torch.Tensor

// melLoss compares two sounds at several scales: short windows see onsets, and long ones pitch.
type melLoss []*audio.Mel

const longestWindow = 1024

func newMelLoss() (scales melLoss) {
	for size := 64; size <= longestWindow; size *= 4 {
		scales = append(scales, audio.NewMel(audio.MelConfig{
			STFT: audio.STFT{Size: size, Hop: size / 4}, Rate: rate, Bands: min(size/8, 80), Power: 1, Slaney: true,
		}))
	}
	return scales
}

// distance is the mean difference of the logarithms, in which 0.1 is 2 dB.
func (scales melLoss) distance(got, want *torch.Tensor) *torch.Tensor {
	const floor = 1e-5 // below which a band counts as silent
	terms := make([]*torch.Tensor, len(scales))
	for i, mel := range scales {
		terms[i] = nn.L1(mel.Forward(got).AddScalar(floor).Log(), mel.Forward(want).AddScalar(floor).Log())
	}
	return torch.Stack(terms, 0).Mean().DivScalar(math.Ln10)
}

func (t *trainer) codecLoss(sound *torch.Tensor) losses {
	decoded := t.codec.Forward(sound)
	scores, got := t.discriminator.Forward(decoded)
	var want []*torch.Tensor
	torch.NoGrad(func() { _, want = t.discriminator.Forward(sound) })
	distances := make([]*torch.Tensor, len(got))
	for i := range got {
		distances[i] = nn.L1(got[i], want[i])
	}
	mel, waveform := t.mel.distance(decoded, sound), nn.L1(decoded, sound)
	adversarial, features := hinge(scores), torch.Stack(distances, 0).Mean()
	total := mel.Add(waveform.MulScalar(waveformWeight)).Add(adversarial.MulScalar(adversarialWeight)).Add(features.MulScalar(featureWeight))
	return losses{"loss": total, "mel": mel, "waveform": waveform, "adversarial": adversarial, "features": features}
}

func (t *trainer) discriminatorLoss(sound *torch.Tensor) losses {
	var decoded *torch.Tensor
	torch.NoGrad(func() { decoded = t.codec.Forward(sound) })
	sound = sound.Detach().SetRequiresGrad(true)
	soundScores, _ := t.discriminator.Forward(sound)
	decodedScores, _ := t.discriminator.Forward(decoded)
	penalty := t.gradientPenalty(soundScores, sound)
	total := hinge(soundScores).Add(hinge(decodedScores.Neg())).Add(penalty.MulScalar(penaltyWeight))
	return losses{"loss_d": total, "penalty": penalty}
}

// hinge is how far scores fall short of 1.
func hinge(scores *torch.Tensor) *torch.Tensor { return scores.Neg().AddScalar(1).ReLU().Mean() }

// gradientPenalty is R1: the squared slope of each real sound's mean score, which keeps the discriminator smooth.
func (t *trainer) gradientPenalty(scores, sound *torch.Tensor) *torch.Tensor {
	// This is a backward pass too. So in float16 it needs the scale, and it runs outside autocast.
	scale := t.acc.Scaler().CurrentScale()
	var slope *torch.Tensor
	amp.Autocast(sound.Device(), amp.Float32, func() {
		scaled := scores.Mean(torch.Dim(1, 2)).Sum().Mul(scale)
		slope = torch.Grad([]*torch.Tensor{scaled}, []*torch.Tensor{sound}, torch.CreateGraph())[0].Div(scale)
	})
	return slope.Square().Sum(torch.Dim(1, 2)).Mean()
}
