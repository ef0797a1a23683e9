package llama_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop"
	"github.com/gallop-ml/gallop/fsdp"
	"github.com/gallop-ml/gallop/internal/testing/ranks"
	"github.com/gallop-ml/gallop/internal/testing/solo"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

func TestLoadingTakesOneCopyOrOneShare(t *testing.T) {
	const weightsMiB = 24 * 16
	dir := ranks.Dir(t)
	if !ranks.InRank() {
		large := random(t, `"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 8`)
		require.Equal(t, weightsMiB, nn.CountParameters(large).Total*4>>20)
		nn.To(large, torch.BFloat16) // as most are stored
		require.NoError(t, large.Save(t.Context(), nil, dir))
	}
	for _, size := range []int{1, 4} {
		ranks.Run(t, size, func(t *testing.T) {
			var config gallop.Config
			var options []llama.Option
			if size > 1 {
				config.Strategy = fsdp.NewStrategy(fsdp.Config{})
				options = append(options, llama.Deferred())
			}
			require.NoError(t, gallop.Run(t.Context(), config, func(ctx context.Context, acc *gallop.Accelerator) error {
				generate(t, random(t, ""), promptsOf(3), llama.GenerateConfig{MaxTokens: 1}) // pages the code in
				before := solo.PeakMiB(t)
				model := load(t, dir, options...)
				require.NoError(t, acc.PrepareForInference(ctx, model))
				generate(t, model, promptsOf(3), llama.GenerateConfig{MaxTokens: 1})
				grown := solo.PeakMiB(t) - before
				t.Logf("on %d ranks the peak grew by %d MiB, for %d MiB of weights", size, grown, weightsMiB)
				assert.Less(t, grown, weightsMiB/size+5*16, "beyond the share, only a few blocks of 16 MiB")
				return nil
			}))
		})
	}
}
