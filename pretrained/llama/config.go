package llama

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/unsupported"
)

// config is the part of config.json that decides the arithmetic.
type config struct {
	Type          string    `json:"model_type"`
	Vocabulary    int       `json:"vocab_size"`
	Width         int       `json:"hidden_size"`
	MLPWidth      int       `json:"intermediate_size"`
	Layers        int       `json:"num_hidden_layers"`
	Heads         int       `json:"num_attention_heads"`
	KeyValueHeads *int      `json:"num_key_value_heads"`
	HeadSize      int       `json:"head_dim"`
	MaxPositions  int       `json:"max_position_embeddings"`
	Activation    string    `json:"hidden_act"`
	Epsilon       float64   `json:"rms_norm_eps"`
	InitialStd    float64   `json:"initializer_range"`
	Dropout       float64   `json:"attention_dropout"`
	Tied          bool      `json:"tie_word_embeddings"`
	AttentionBias bool      `json:"attention_bias"`
	MLPBias       bool      `json:"mlp_bias"`
	Padding       *int      `json:"pad_token_id"`
	End           tokenList `json:"eos_token_id"`

	Window      *int     `json:"sliding_window"`
	UsesWindow  bool     `json:"use_sliding_window"`
	FirstWindow int      `json:"max_window_layers"`
	LayerTypes  []string `json:"layer_types"`

	rotaryConfig
	Rotates       []int `json:"no_rope_layers"` // despite that name, 1 means that a layer has rotary positions
	NoRotaryEvery int   `json:"no_rope_layer_interval"`

	// These are read only to be refused.
	Architectures []string       `json:"architectures"`
	Quantization  any            `json:"quantization_config"`
	CustomCode    map[string]any `json:"auto_map"`
	Causal        *bool          `json:"is_causal"`
	Interleaved   bool           `json:"rope_interleaved"`
}

// tokenList is one id or a list of them.
type tokenList []int

func (l *tokenList) UnmarshalJSON(text []byte) error {
	if text[0] != '[' && text[0] != 'n' {
		text = slices.Concat([]byte("["), text, []byte("]"))
	}
	return json.Unmarshal(text, (*[]int)(l))
}

// families gives transformers' defaults for each model type, where they are not Llama's.
var families = map[string]string{
	"llama":   `{"eos_token_id": 2}`,
	"mistral": `{"eos_token_id": 2, "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}`,
	"qwen2":   `{` + qwenDefaults + `}`,
	"qwen3":   `{` + qwenDefaults + `, "head_dim": 128}`,
	"smollm3": `{"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
		"max_position_embeddings": 32768, "pad_token_id": 128004, "eos_token_id": 128001, "tie_word_embeddings": true,
		"no_rope_layer_interval": 4, "rope_theta": 2000000}`,
}

const qwenDefaults = `"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
	"sliding_window": 4096, "max_window_layers": 28`

const otherArchitectures = "export it with torch.export, and load it with package torch/export"

func parseConfig(text []byte) (*config, error) {
	c := &config{}
	if err := json.Unmarshal(text, c); err != nil {
		return nil, err
	}
	defaults, known := families[c.Type]
	if !known {
		return nil, unsupported.Errorf("its model_type is %q, and package llama implements only %s: %s",
			c.Type, strings.Join(slices.Sorted(maps.Keys(families)), ", "), otherArchitectures)
	}
	c = &config{Vocabulary: 32000, Width: 4096, MLPWidth: 11008, Layers: 32, Heads: 32, MaxPositions: 2048, Activation: "silu", Epsilon: 1e-6, InitialStd: 0.02}
	c.Theta = 10000
	if err := errors.Join(json.Unmarshal([]byte(defaults), c), json.Unmarshal(text, c)); err != nil {
		return nil, err
	}
	if c.KeyValueHeads == nil {
		c.KeyValueHeads = &c.Heads
	}
	c.HeadSize = cmp.Or(c.HeadSize, c.Width/max(1, c.Heads))
	if err := c.checkSizes(); err != nil {
		return nil, err
	}
	if err := c.checkImplemented(); err != nil {
		return nil, err
	}
	return c, cmp.Or(c.resolveLayers(), c.resolveRotary())
}

func (c *config) checkSizes() error {
	for _, size := range []struct {
		name        string
		value, most int
	}{
		{"vocab_size", c.Vocabulary, 1 << 24}, {"hidden_size", c.Width, 1 << 20}, {"intermediate_size", c.MLPWidth, 1 << 20},
		{"num_hidden_layers", c.Layers, 1 << 10}, {"num_attention_heads", c.Heads, 1 << 12}, {"num_key_value_heads", *c.KeyValueHeads, 1 << 12},
		{"head_dim", c.HeadSize, 1 << 12}, {"max_position_embeddings", c.MaxPositions, 1 << 30},
	} {
		if size.value < 1 || size.value > size.most {
			return fmt.Errorf("its %s is %d, and must be from 1 to %d", size.name, size.value, size.most)
		}
	}
	switch {
	case c.Heads%*c.KeyValueHeads != 0:
		return fmt.Errorf("its num_attention_heads, %d, is no multiple of its num_key_value_heads, %d", c.Heads, *c.KeyValueHeads)
	case c.HeadSize%2 != 0:
		return fmt.Errorf("its head_dim is %d, and rotary positions need an even one", c.HeadSize)
	case c.Padding != nil && (*c.Padding < -c.Vocabulary || *c.Padding >= c.Vocabulary):
		return fmt.Errorf("its pad_token_id, %d, is not one of its %d tokens", *c.Padding, c.Vocabulary)
	case c.Dropout < 0 || c.Dropout >= 1:
		return fmt.Errorf("its attention_dropout is %v, and must be at least 0 and below 1", c.Dropout)
	case c.Epsilon < 0 || c.InitialStd < 0:
		return errors.New("its rms_norm_eps and initializer_range cannot be negative")
	}
	return nil
}

func unimplemented(setting string, value any) error {
	return unsupported.Errorf("its %s is %v, which package llama does not implement: %s", setting, value, otherArchitectures)
}

func (c *config) checkImplemented() error {
	predictsTokens := func(class string) bool { return strings.HasSuffix(class, "ForCausalLM") }
	switch {
	case c.Quantization != nil:
		return unsupported.Errorf("it has a quantization_config, and package llama does not implement quantised weights: use the model that this one was made from")
	case len(c.Architectures) > 0 && !slices.ContainsFunc(c.Architectures, predictsTokens):
		return unimplemented("architectures", c.Architectures)
	case c.CustomCode["AutoModelForCausalLM"] != nil:
		return unimplemented("auto_map", c.CustomCode["AutoModelForCausalLM"])
	case c.Activation != "silu" && c.Activation != "swish":
		return unimplemented("hidden_act", c.Activation)
	case c.Causal != nil && !*c.Causal:
		return unimplemented("is_causal", false)
	case c.Interleaved:
		return unimplemented("rope_interleaved", true)
	case c.Type == "llama" && c.Window != nil && *c.Window < c.MaxPositions: // transformers heeds it only when it generates
		return unimplemented("sliding_window", *c.Window)
	}
	return nil
}

const (
	fullAttention    = "full_attention"
	slidingAttention = "sliding_attention"
)

// resolveLayers fills in Rotates and LayerTypes, which each family implies in its own way.
func (c *config) resolveLayers() error {
	if c.Type != "smollm3" {
		c.Rotates, c.NoRotaryEvery = nil, 0
	}
	if c.Type == "llama" {
		c.LayerTypes = nil
	}
	if c.Type != "mistral" && !c.UsesWindow || c.Type == "llama" {
		c.Window = nil
	}
	if c.Rotates == nil {
		c.Rotates = slices.Repeat([]int{1}, c.Layers)
		for layer := c.NoRotaryEvery - 1; c.NoRotaryEvery > 0 && layer < c.Layers; layer += c.NoRotaryEvery {
			c.Rotates[layer] = 0
		}
	}
	if len(c.Rotates) < c.Layers {
		return fmt.Errorf("its no_rope_layers has %d items for %d layers", len(c.Rotates), c.Layers)
	}
	if c.LayerTypes == nil {
		c.LayerTypes = slices.Repeat([]string{fullAttention}, c.Layers)
		for layer := range c.LayerTypes {
			if c.Window != nil && c.slidesByDefault(layer) {
				c.LayerTypes[layer] = slidingAttention
			}
		}
	}
	if len(c.LayerTypes) != c.Layers {
		return fmt.Errorf("its layer_types has %d items for %d layers", len(c.LayerTypes), c.Layers)
	}
	for _, kind := range c.LayerTypes {
		if kind != fullAttention && kind != slidingAttention {
			return unimplemented("layer_types", kind)
		}
		if kind == slidingAttention && (c.Window == nil || *c.Window < 1) {
			return errors.New("it has layers with sliding attention, but no positive sliding_window is in use")
		}
	}
	return nil
}

func (c *config) slidesByDefault(layer int) bool {
	switch c.Type {
	case "qwen2", "qwen3":
		return layer >= c.FirstWindow
	case "smollm3":
		return c.Rotates[layer] == 0
	}
	return true
}

// window returns how many positions a token sees in a layer, its own included, or 0 for all.
func (c *config) window(layer int) int {
	if c.LayerTypes[layer] == slidingAttention {
		return *c.Window
	}
	return 0
}

// biases says which projections have one.
func (c *config) biases() (queryKeyValue, output, mlp bool) {
	switch c.Type {
	case "mistral":
		return false, false, false
	case "qwen2":
		return true, false, false
	case "qwen3":
		return c.AttentionBias, c.AttentionBias, false
	}
	return c.AttentionBias, c.AttentionBias, c.MLPBias
}
