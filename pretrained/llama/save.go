package llama

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/modeldir"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Save writes a folder, at a path or a URL, that [Load] and transformers read. Save the tokenizer there too.
//
// In a run, every rank calls it with its Accelerator, and the model may be sharded or split. Outside one, acc is nil.
// A model with adapters is refused: merge them first, or save them alone.
func (m *Model) Save(ctx context.Context, acc *gallop.Accelerator, location string) error {
	config := maps.Clone(m.settings[configFile])
	err := attempt.InScope(func() error {
		c, embedding := *m.config, m.Decoder.EmbedTokens.Weight
		c.Vocabulary = embedding.Size(0)
		c.Tied = m.LMHead.Weight == embedding
		for key, value := range map[string]any{
			"vocab_size": c.Vocabulary, "tie_word_embeddings": c.Tied,
			"dtype": embedding.DType().String(), "torch_dtype": embedding.DType().String(), // the latter for older versions of transformers
		} {
			config[key], _ = json.Marshal(value) // these values always encode
		}
		return m.checkFits(nn.Defer(func() *Model { return build(&c, embedding.DType()) }), acc != nil)
	})
	if err != nil {
		return fmt.Errorf("llama: saving: %w", err)
	}
	settings := map[string]any{configFile: config}
	if generation := m.settings[generationFile]; generation != nil {
		settings[generationFile] = generation
	}
	return modeldir.Save(ctx, acc, location, weightsFile, m, settings)
}

// checkFits refuses a model that is no longer what its config.json describes. transformers would pass over an extra
// tensor, and draw a missing one at random.
func (m *Model) checkFits(described *Model, inRun bool) error {
	own, wanted := nn.StateDict(m), nn.StateDict(described)
	for _, key := range slices.Sorted(maps.Keys(own)) {
		switch share := placement.ShareOf(own[key]); {
		case strings.Contains(key, ".parametrizations."):
			return fmt.Errorf("%q is part of a parametrisation, which transformers would pass over: call nn.Unparametrize before saving the model", key)
		case wanted[key] == nil:
			return fmt.Errorf("the model has gained %q, which transformers would pass over: merge an adapter before saving the model, or save the adapter alone", key)
		case !slices.Equal(share.Whole, wanted[key].Shape()):
			return fmt.Errorf("%q has shape %v, where config.json and the embedding imply %v", key, share.Whole, wanted[key].Shape())
		case share.Placement != nil && !inRun:
			return fmt.Errorf("%q is divided among ranks, so Save needs the Accelerator", key)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(wanted)) {
		if own[key] == nil {
			return fmt.Errorf("the model has lost %q, which config.json describes", key)
		}
	}
	return nil
}
