package llama

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/internal/modeldir"
	"github.com/gallop-ml/gallop/internal/placement"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Save writes a folder, at a path or a URL, that [Load] and transformers read. Save the tokenizer there too.
//
// In a run, every rank calls it with its Accelerator, and the model may be sharded or split. Outside one, acc is nil.
// A model with adapters is refused: merge them first, or save them alone.
func (m *Model) Save(ctx context.Context, acc *gallop.Accelerator, location string) error {
	var dict map[string]*torch.Tensor
	if err := torch.Try(func() { dict = nn.StateDict(m) }); err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(dict)) {
		if _, known := slices.BinarySearch(m.keys, key); !known {
			return fmt.Errorf("llama: the model has gained %q, which transformers would pass over: merge an adapter before saving the model, or save the adapter alone", key)
		}
		if acc == nil && placement.ShareOf(dict[key]).Placement != nil {
			return fmt.Errorf("llama: %q is divided among ranks, so Save needs the Accelerator", key)
		}
	}
	embedding := m.Decoder.EmbedTokens.Weight
	config := maps.Clone(m.settings[configFile])
	set := func(key string, value any) { config[key], _ = json.Marshal(value) } // these values always encode
	set("tie_word_embeddings", m.LMHead.Weight == embedding)
	set("vocab_size", embedding.Size(0))
	set("dtype", embedding.DType().String())
	set("torch_dtype", embedding.DType().String()) // its name before transformers 4.56

	settings := map[string]any{configFile: config}
	if generation := m.settings[generationFile]; generation != nil {
		settings[generationFile] = generation
	}
	return modeldir.Save(ctx, acc, location, weightsFile, m, settings)
}
