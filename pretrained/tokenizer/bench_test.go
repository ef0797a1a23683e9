package tokenizer_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
)

// benchmarkModels returns the names and folders of a model of each kind.
func benchmarkModels(b *testing.B) [][2]string {
	py := families(b)
	return [][2]string{
		{"SmolLM2", download(b, smolLM2)}, {"GPT-2", download(b, gpt2)}, {"BERT", download(b, bert)},
		{"Llama2", build(b, py, llama2)}, {"Llama3", build(b, py, llama3)}, {"Qwen3", build(b, py, qwen3)},
	}
}

// BenchmarkEncode encodes texts that neither side has seen, on one thread, and reports how many times
// faster that is than the quickest call of Python's tokenizers, which leaves out the offsets.
func BenchmarkEncode(b *testing.B) {
	var manual string // Python's own: English with some code
	oracle.Run(b, "from pydoc_data.topics import topics", nil).Decode(`"".join(topics.values())`, &manual)
	prose := strings.Split(manual, "\n\n\n")
	for _, model := range benchmarkModels(b) {
		for _, corpus := range []struct {
			name  string
			texts []string
		}{{"prose", prose}, {"awkward", awkwardTexts(10_000, nil)}} {
			b.Run(model[0]+"/"+corpus.name, func(b *testing.B) {
				b.SetBytes(int64(len(strings.Join(corpus.texts, ""))))
				var python float64
				for b.Loop() {
					b.StopTimer()
					python += pythonSeconds(b, model[1], corpus.texts)
					tok := load(b, model[1])
					b.StartTimer()
					for _, text := range corpus.texts {
						if _, err := tok.Encode(text); err != nil {
							b.Fatal(err)
						}
					}
				}
				b.ReportMetric(python/b.Elapsed().Seconds(), "times-Python")
			})
		}
	}
}

func pythonSeconds(b *testing.B, dir string, texts []string) (seconds float64) {
	py := reference(b, "AutoTokenizer", dir)
	py.Run(`
		import time
		start = time.perf_counter()
		tok.backend_tokenizer.encode_batch_fast(texts)
		seconds = time.perf_counter() - start
	`, oracle.Vars{"texts": texts})
	py.Decode("seconds", &seconds)
	return seconds
}

// BenchmarkLongWords shows that the speed hardly depends on the length of a word.
func BenchmarkLongWords(b *testing.B) {
	for _, model := range benchmarkModels(b) {
		tok := load(b, model[1])
		for _, size := range []int{10_000, 1_000_000} {
			texts := longTexts(size)
			b.Run(fmt.Sprint(model[0], "/", size), func(b *testing.B) {
				b.SetBytes(int64(size * len(texts)))
				for b.Loop() {
					for _, text := range texts {
						decode(b, tok, encode(b, tok, text))
					}
				}
			})
		}
	}
}

func BenchmarkLoad(b *testing.B) {
	dir := download(b, smolLM2)
	for b.Loop() {
		_, err := tokenizer.Load(b.Context(), dir)
		require.NoError(b, err)
	}
}
