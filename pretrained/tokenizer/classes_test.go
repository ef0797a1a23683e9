package tokenizer

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
)

func TestTheTablesOfClassesAreTransformers(t *testing.T) {
	py := oracle.Run(t, `
		from transformers.models.auto import tokenization_auto as auto
		usual = {k: v or "" for k, v in auto.TOKENIZER_MAPPING_NAMES.items()}
		forced = [k for k in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS if usual[k] != "TokenizersBackend"]
	`, nil)
	var usual map[string]string
	var forced []string
	py.Decode("usual", &usual)
	py.Decode("forced", &forced)

	assert.Equal(t, []string{"qwen2"}, forced)
	assert.Empty(t, usual["llama"]+usual["smollm3"])
	for class, types := range modelTypes {
		for _, modelType := range strings.Fields(types) {
			assert.Equal(t, class, canonicalClass(usual[modelType]), modelType)
		}
	}
	for modelType, class := range usual {
		if canonicalClass(class) == asWritten {
			assert.Contains(t, strings.Fields(modelTypes[asWritten]), modelType)
		}
	}
	for alias, class := range aliases {
		if class != asWritten {
			var bases []string
			py.Decode(`[c.__name__ for c in auto.tokenizer_class_from_name("`+alias+`").__mro__]`, &bases)
			assert.Contains(t, bases, class, alias)
		}
	}
}
