package llama

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"

	"github.com/gallop-ml/gallop/internal/unsupported"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/aten"
	"github.com/gallop-ml/gallop/torch/nn"
)

// rotaryConfig has both ways in which transformers has written the settings of rotary positions.
type rotaryConfig struct {
	Theta      float64                    `json:"rope_theta"`
	Scaling    map[string]json.RawMessage `json:"rope_scaling"`
	Parameters map[string]json.RawMessage `json:"rope_parameters"`
	Partial    float64                    `json:"partial_rotary_factor"`
	Original   float64                    `json:"original_max_position_embeddings"`

	rope rope // what they come to
}

type rope struct {
	Type     string  `json:"rope_type"`
	OldType  string  `json:"type"`
	Theta    float64 `json:"rope_theta"`
	Partial  float64 `json:"partial_rotary_factor"`
	Factor   float64 `json:"factor"`
	Original float64 `json:"original_max_position_embeddings"`

	// Llama 3's.
	Low  float64 `json:"low_freq_factor"`
	High float64 `json:"high_freq_factor"`

	// YaRN's.
	Attention *float64 `json:"attention_factor"`
	Scale     float64  `json:"mscale"`
	ScaleAll  float64  `json:"mscale_all_dim"`
	BetaFast  float64  `json:"beta_fast"`
	BetaSlow  float64  `json:"beta_slow"`
	Truncate  bool     `json:"truncate"`
	Finetuned bool     `json:"finetuned"` // only describes the model
}

func (c *config) resolveRotary() error {
	given := c.Parameters
	if len(c.Scaling) > 0 {
		given = c.Scaling
	}
	text, _ := json.Marshal(given) // it has just been parsed
	r := rope{Theta: c.Theta, Partial: cmp.Or(c.Partial, 1), Original: float64(c.MaxPositions), Truncate: true}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&r)
	r.Type = cmp.Or(r.Type, r.OldType, "default")
	r.Original = cmp.Or(c.Original, r.Original)
	if r.Type == "yarn" {
		r.Factor = cmp.Or(r.Factor, float64(c.MaxPositions)/r.Original)
	}
	_, mistyped := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case r.Type != "default" && r.Type != "linear" && r.Type != "llama3" && r.Type != "yarn":
		return unimplemented("rope_type", r.Type)
	case mistyped:
		return fmt.Errorf("its settings of rotary positions: %w", err)
	case err != nil: // an unknown setting
		return unsupported.Errorf("its settings of rotary positions: %w", err)
	case r.Partial != 1:
		return unimplemented("partial_rotary_factor", r.Partial)
	case r.Theta <= 1 || r.Original < 1:
		return fmt.Errorf("its rope_theta, %v, must be above 1, and its original_max_position_embeddings, %v, at least 1", r.Theta, r.Original)
	case r.Type != "default" && r.Factor <= 0:
		return fmt.Errorf("its rope_type %s needs a positive factor", r.Type)
	case r.Type == "llama3" && (r.Low <= 0 || r.High <= r.Low):
		return fmt.Errorf("its rope_type llama3 needs a positive low_freq_factor and a larger high_freq_factor, not %v and %v", r.Low, r.High)
	}
	c.rope = r
	return nil
}

// context is the longest sequence that the model is meant for. Scaling may go beyond max_position_embeddings.
func (c *config) context() int {
	if c.rope.Type == "yarn" || c.rope.Type == "linear" {
		return max(c.MaxPositions, int(min(c.rope.Original*c.rope.Factor, math.MaxInt32)))
	}
	return c.MaxPositions
}

// rotary turns positions into the angles by which attention rotates its queries and keys.
type rotary struct {
	// FrequencyBits holds the bits of float32 values. As integers they keep all their digits when nn.To narrows the model.
	FrequencyBits *torch.Tensor `nn:",buffer,nonpersistent"`

	amplitude float64
}

// newRotary rounds as transformers does. At far positions, the last bit of a frequency shows in the logits.
func newRotary(r rope, headSize int) *rotary {
	made := &rotary{amplitude: 1}
	torch.Scope(func() {
		exponents := torch.Arange(headSize/2, torch.Float32).MulScalar(2).DivScalar(headSize)
		periods := aten.PowScalarTensor(r.Theta, exponents)
		frequencies := periods.Reciprocal()
		switch r.Type {
		case "linear":
			frequencies = frequencies.DivScalar(r.Factor)
		case "llama3":
			frequencies = r.llama3(frequencies)
		case "yarn":
			frequencies = r.yarn(periods)
			made.amplitude = r.yarnAmplitude()
		}
		made.FrequencyBits = nn.NewBuffer(frequencies.ViewDType(torch.Int32))
	})
	return made
}

// llama3 slows the long waves by the factor, keeps the short ones, and blends those between.
func (r rope) llama3(frequencies *torch.Tensor) *torch.Tensor {
	wavelengths := frequencies.Reciprocal().MulScalar(2 * math.Pi)
	turns := wavelengths.Reciprocal().MulScalar(r.Original)
	kept := turns.SubScalar(r.Low).DivScalar(r.High-r.Low).Clamp(0, 1)
	return complement(kept).Mul(frequencies).DivScalar(r.Factor).Add(kept.Mul(frequencies))
}

// yarn does the same, but blends along the pairs of features.
func (r rope) yarn(periods *torch.Tensor) *torch.Tensor {
	pairs := periods.Numel()
	// The pair that turns so often within the original context.
	pairFor := func(turns float64) float64 {
		return float64(pairs) * math.Log(r.Original/(2*math.Pi*turns)) / math.Log(r.Theta)
	}
	first, last := pairFor(cmp.Or(r.BetaFast, 32)), pairFor(cmp.Or(r.BetaSlow, 1))
	if r.Truncate {
		first, last = math.Floor(first), math.Ceil(last)
	}
	first, last = max(first, 0), min(last, float64(2*pairs-1))
	kept := complement(torch.Arange(pairs, torch.Float32).SubScalar(first).DivScalar(cmp.Or(last-first, 0.001)).Clamp(0, 1))
	return periods.MulScalar(r.Factor).Reciprocal().Mul(complement(kept)).Add(periods.Reciprocal().Mul(kept))
}

func (r rope) yarnAmplitude() float64 {
	amplitude := func(scale float64) float64 { return 1 + 0.1*scale*math.Log(max(1, r.Factor)) }
	switch {
	case r.Attention != nil:
		return *r.Attention
	case r.Scale != 0 && r.ScaleAll != 0:
		return amplitude(r.Scale) / amplitude(r.ScaleAll)
	}
	return amplitude(1)
}

func complement(share *torch.Tensor) *torch.Tensor { return share.Neg().AddScalar(1) }

// angles returns cosines and sines of shape [rows, 1, length, head size]. The first half of the sines is negated.
func (r *rotary) angles(positions *torch.Tensor, dtype torch.DType) (cos, sin *torch.Tensor) {
	angles := positions.To(torch.Float32).Unsqueeze(1).Unsqueeze(3).Mul(r.FrequencyBits.ViewDType(torch.Float32))
	cos = angles.Cos().MulScalar(r.amplitude).To(dtype)
	sin = angles.Sin().MulScalar(r.amplitude).To(dtype)
	return torch.Cat([]*torch.Tensor{cos, cos}, -1), torch.Cat([]*torch.Tensor{sin.Neg(), sin}, -1)
}
