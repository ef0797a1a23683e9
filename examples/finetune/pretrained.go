package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/gallop-ml/gallop/remote"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/weights"
)

// The files in a model's folder.
const (
	configFile  = "config.json"
	weightsFile = "model.safetensors"
)

// copiedFiles go into the export, if the model has them.
var copiedFiles = []string{
	"vocab.json", "merges.txt", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
	"chat_template.jinja", "generation_config.json", configFile,
}

var dtypeSetting = regexp.MustCompile(`("(?:torch_)?dtype"\s*:\s*)"\w+"`)

// keyPrefix is in the keys of a model that was saved with its output layer.
const keyPrefix = "transformer."

// config is the part of config.json that decides the arithmetic.
type config struct {
	Type             string  `json:"model_type"`
	VocabSize        int     `json:"vocab_size"`
	Positions        int     `json:"n_positions"`
	Width            int     `json:"n_embd"`
	Inner            int     `json:"n_inner"`
	Layers           int     `json:"n_layer"`
	Heads            int     `json:"n_head"`
	Epsilon          float64 `json:"layer_norm_epsilon"`
	EmbeddingDropout float64 `json:"embd_pdrop"`
	AttentionDropout float64 `json:"attn_pdrop"`
	ResidualDropout  float64 `json:"resid_pdrop"`
	Activation       string  `json:"activation_function"`
	Tied             bool    `json:"tie_word_embeddings"`
	Scaled           bool    `json:"scale_attn_weights"`
	ScaledByLayer    bool    `json:"scale_attn_by_inverse_layer_idx"`
}

func loadConfig(dir string) (config, error) {
	c := config{ // transformers' defaults
		VocabSize: 50257, Positions: 1024, Width: 768, Layers: 12, Heads: 12, Epsilon: 1e-5,
		EmbeddingDropout: 0.1, AttentionDropout: 0.1, ResidualDropout: 0.1, Activation: "gelu_new", Tied: true, Scaled: true,
	}
	path := filepath.Join(dir, configFile)
	data, err := readText(path)
	if err != nil {
		return c, err
	}
	switch err := json.Unmarshal(data, &c); {
	case err != nil:
		return c, fmt.Errorf("%s: %w", path, err)
	case c.Type != "gpt2":
		return c, fmt.Errorf("%s: the model's type is %q, and this example builds only gpt2", path, c.Type)
	case c.Activation != "gelu_new" && c.Activation != "gelu_pytorch_tanh", !c.Tied, !c.Scaled, c.ScaledByLayer:
		return c, fmt.Errorf("%s: this example needs GPT-2's own activation, attention scale and tied output layer", path)
	case c.Heads < 1 || c.Width%c.Heads != 0:
		return c, fmt.Errorf("%s: %d heads do not divide a width of %d", path, c.Heads, c.Width)
	}
	c.Inner = cmp.Or(c.Inner, 4*c.Width)
	return c, nil
}

func loadModel(ctx context.Context, dir string, c config) (model *GPT2, err error) {
	panicked := torch.Try(func() {
		torch.Scope(func() { // frees the file's copy of the weights
			var file map[string]*torch.Tensor
			if file, err = weights.Load(ctx, dir); err != nil {
				return
			}
			tensors := map[string]*torch.Tensor{}
			for name, t := range file {
				// Older files hold each block's causal mask, and some repeat the tied output layer.
				if !strings.HasSuffix(name, ".attn.bias") && !strings.HasSuffix(name, ".attn.masked_bias") && name != "lm_head.weight" {
					tensors[strings.TrimPrefix(name, keyPrefix)] = t
				}
			}
			if head := file["lm_head.weight"]; tensors["wte.weight"] == nil && head != nil {
				tensors["wte.weight"] = head
			}
			model = newGPT2(c)
			err = nn.LoadStateDict(model, tensors)
		})
	})
	return model, cmp.Or(panicked, err)
}

// checkExport finds a location that will not do before the training, and not after it.
func checkExport(ctx context.Context, dir, location string) error {
	return remote.WithLocalDir(ctx, location, func(out string) error {
		from, _ := os.Stat(dir)
		if to, _ := os.Stat(out); os.SameFile(from, to) {
			return errors.New("--export would replace the model that training starts from: choose another folder")
		}
		probe, err := os.CreateTemp(out, "probe")
		if err != nil {
			return err
		}
		return errors.Join(probe.Close(), os.Remove(probe.Name()))
	})
}

// export writes a folder that transformers loads: the new weights, and the other files from dir.
func export(ctx context.Context, model *GPT2, dir, location string) error {
	return remote.WithLocalDir(ctx, location, func(out string) error {
		prefixed := &struct{ Transformer *GPT2 }{model} // its keys start with keyPrefix
		if err := weights.SaveModel(ctx, filepath.Join(out, weightsFile), prefixed); err != nil {
			return err
		}
		for _, name := range copiedFiles {
			data, err := readText(filepath.Join(dir, name))
			if errors.Is(err, fs.ErrNotExist) && name != configFile {
				continue
			} else if err != nil {
				return err
			}
			if name == configFile { // the weights are float32 now, whatever they were
				data = dtypeSetting.ReplaceAll(data, []byte(`${1}"float32"`))
			}
			if err := replaceFile(filepath.Join(out, name), data); err != nil {
				return err
			}
		}
		return nil
	})
}

// replaceFile makes a file appear whole or not at all, and never writes through a link into the cache.
func replaceFile(path string, data []byte) error {
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*.incomplete")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = file.Write(data)
	if err := errors.Join(err, file.Chmod(0o644), file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}
