package tokenizer_test

import (
	"math"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
)

func TestBadTextIsRefused(t *testing.T) {
	tok := load(t, folder(t, tiny("", "")))
	_, err := tok.Encode("a\ufffdb\xe9")
	assert.ErrorContains(t, err, "not UTF-8 at byte 5 (0xe9)")
	_, err = tok.Encode(strings.Repeat("a", 256<<20+1))
	assert.ErrorContains(t, err, "the limit is 256 MiB")
}

func TestAnIDWithoutATokenIsAnErrorThatTheDecoderSurvives(t *testing.T) {
	tok := load(t, download(t, gpt2))
	ids := encode(t, tok, "🫩")
	for _, id := range []int{-100, tok.Size(), 1 << 32, math.MinInt} {
		_, err := tok.Decode([]int{0, id})
		assert.ErrorContains(t, err, "no token has the id")

		decoder := tok.NewDecoder()
		_, err = decoder.Next(ids[0])
		require.NoError(t, err)
		_, err = decoder.Next(id)
		assert.ErrorContains(t, err, "(the highest is 50256)")
		assert.Equal(t, "🫩", strings.Join(stream(t, decoder, ids[1:]), ""))
	}
}

func TestADecoderHoldsBackOnlyWhatMayChange(t *testing.T) {
	tok := load(t, download(t, gpt2))
	ids := encode(t, tok, "Hi 😀 there")
	assert.Equal(t, []string{"Hi", " ", "😀", " there", ""}, stream(t, tok.NewDecoder(), ids))
	assert.Equal(t, []string{"Hi", " ", "\ufffd"}, stream(t, tok.NewDecoder(), ids[:2]))

	tok = load(t, build(t, families(t), llama2))
	ids = nil
	for _, token := range []string{"▁", "a", "<0xC3>", "<0xA9>", "▁", "<0x0A>"} {
		id, ok := tok.ID(token)
		require.True(t, ok, token)
		ids = append(ids, id)
	}
	assert.Equal(t, []string{"", "a", "", "", "é ", "", "\n"}, stream(t, tok.NewDecoder(), ids))
}

// longTexts are those on which a careless tokenizer takes quadratic time.
func longTexts(size int) map[string]string {
	texts := map[string]string{}
	for name, unit := range map[string]string{
		"word": "the", "spaces": " ", "lines": " \n", "digits": "1", "signs": "<", "marks": "\u0301\u0323", "Chinese": "你好", "tokens": "<s> ",
	} {
		texts[name] = "a" + strings.Repeat(unit, size/len(unit)) + "b"
	}
	return texts
}

func TestLongWordsAgreeWithTransformers(t *testing.T) {
	py := families(t)
	for name, dir := range map[string]string{"GPT-2": download(t, gpt2), "BERT": download(t, bert), "Llama 2": build(t, py, llama2), "Qwen 3": build(t, py, qwen3)} {
		tok, py := load(t, dir), reference(t, "AutoTokenizer", dir)
		for kind, text := range longTexts(20_000) {
			var want []int
			py.Run("", oracle.Vars{"text": text})
			py.Decode("tok(text).input_ids", &want)
			assert.True(t, assert.ObjectsAreEqual(want, encode(t, tok, text)), "%s on %s", name, kind)
		}
	}
}

func TestGoroutinesShareATokenizer(t *testing.T) {
	dir := download(t, smolLM2)
	alone, shared := load(t, dir), load(t, dir)
	texts := awkwardTexts(300, []string{"<|im_end|>"})
	type result struct {
		ids, chat []int
		text      string
	}
	run := func(tok *tokenizer.Tokenizer) (results []result) {
		for _, text := range texts {
			ids, err := tok.Encode(text)
			assert.NoError(t, err)
			decoded, err := tok.Decode(ids)
			assert.NoError(t, err)
			chat, err := tok.EncodeChat([]tokenizer.Message{{Role: "user", Content: text}}, tokenizer.ChatConfig{})
			assert.NoError(t, err)
			results = append(results, result{ids, chat, decoded})
		}
		return results
	}
	want := run(alone)
	var group sync.WaitGroup
	for range 8 {
		group.Go(func() { assert.Equal(t, want, run(shared)) })
	}
	group.Wait()
}
