package combinations

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/data"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/llama"
	"github.com/gallop-ml/gallop/torch"
)

const rowsFile = "rows.jsonl"

// writeFixtures returns a folder with the rows and the models that runs load.
func writeFixtures(t *testing.T, withArchives bool) string {
	dir := t.TempDir()
	writeRows(t, dir)
	writeLlama(t, dir)
	if withArchives {
		writeArchives(t, dir)
	}
	return dir
}

// sequences differ in length, and follow a rule that a model can learn.
func sequences() (all []data.Sequence) {
	source := rand.New(rand.NewPCG(1, 2))
	for range updatesInEpoch * globalBatch {
		tokens := []int{source.IntN(vocabulary)}
		for i := range 3 + source.IntN(5) {
			tokens = append(tokens, (3*tokens[i]+1+source.IntN(2))%vocabulary)
		}
		all = append(all, data.Sequence{Tokens: tokens, Labels: tokens})
	}
	return all
}

// writeRows leaves one row for an epoch's last update, in which the other ranks then have no batch.
func writeRows(t *testing.T, dir string) {
	var text []byte
	for _, s := range sequences()[globalBatch-1:] {
		line, err := json.Marshal(s)
		require.NoError(t, err)
		text = fmt.Appendf(text, "%s\n", line)
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, rowsFile), text, 0o666))
}

// writeLlama gives the model three key heads, which two ranks cannot share equally.
func writeLlama(t *testing.T, dir string) {
	torch.ManualSeed(1)
	model, err := llama.New(fmt.Appendf(nil, `{
		"model_type": "llama", "vocab_size": %d, "hidden_size": %d, "intermediate_size": %d, "num_hidden_layers": 2,
		"num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 16, "initializer_range": 0.1
	}`, vocabulary, width, hidden))
	require.NoError(t, err)
	require.NoError(t, model.Save(t.Context(), nil, filepath.Join(dir, "llama")))
}

func writeArchives(t *testing.T, dir string) {
	oracle.Run(t, `
		class Block(nn.Module):
			def __init__(s, norm):
				super().__init__()
				s.norm, s.up, s.down = norm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)
			def forward(s, x):
				return x + s.down(s.up(s.norm(x)).tanh())
		class Net(nn.Module):
			def __init__(s, norm):
				super().__init__()
				s.embed = nn.Embedding(vocabulary, width)
				s.blocks = nn.Sequential(Block(norm), Block(norm))
				s.head = nn.Linear(width, vocabulary)
				s.head.weight = nn.init.normal_(s.embed.weight, 0, 0.3)
			def forward(s, tokens):
				return s.head(s.blocks(s.embed(tokens)))
		torch.manual_seed(0)
		for norm in nn.LayerNorm, nn.BatchNorm1d:
			program = torch.export.export(Net(norm), (torch.arange(5),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
			torch.export.save(program, f"{folder}/{norm.__name__}.pt2")`,
		oracle.Vars{"folder": dir, "vocabulary": vocabulary, "width": width, "hidden": hidden})
}
