package tokenizer_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
)

// pythonEngine is another library's tokenizer: the session's tok.
type pythonEngine struct {
	py   *oracle.Session
	size int
}

func newPythonEngine(t *testing.T, dir string) pythonEngine {
	e := pythonEngine{py: reference(t, "AutoTokenizer", dir)}
	e.py.Decode("len(tok)", &e.size)
	return e
}

func (e pythonEngine) Size() int { return e.size }

func (e pythonEngine) Encode(text string, add bool) (ids []int, _ error) {
	e.py.Run("", oracle.Vars{"text": text, "add": add})
	e.py.Decode("tok(text, add_special_tokens=add).input_ids", &ids)
	return ids, nil
}

func (e pythonEngine) Decode(ids []int, skip bool) (text string, _ error) {
	e.py.Run("", oracle.Vars{"ids": ids, "skip": skip})
	e.py.Decode("tok.decode(ids, skip_special_tokens=skip)", &text)
	return text, nil
}

func (e pythonEngine) ID(token string) (id int, ok bool) {
	e.py.Run("", oracle.Vars{"token": token})
	e.py.Decode("tok.get_vocab().get(token, -1)", &id)
	return id, id >= 0
}

type placingEngine struct{ pythonEngine }

func (e placingEngine) EncodeOffsets(text string) (ids []int, offsets [][2]int, _ error) {
	e.py.Run("out = tok(text, add_special_tokens=False, return_offsets_mapping=True)", oracle.Vars{"text": text})
	e.py.Decode("out.input_ids", &ids)
	e.py.Decode("[[len(text[:i].encode()) for i in span] for span in out.offset_mapping]", &offsets)
	return ids, offsets, nil
}

// wrapped is an engine that takes no trip to Python for each id.
type wrapped struct{ *tokenizer.Tokenizer }

func (w wrapped) Encode(text string, add bool) ([]int, error) {
	if add {
		return w.Tokenizer.Encode(text)
	}
	return w.Tokenizer.Encode(text, tokenizer.NoSpecialTokens())
}

func (w wrapped) Decode(ids []int, skip bool) (string, error) {
	if skip {
		return w.Tokenizer.Decode(ids, tokenizer.SkipSpecialTokens())
	}
	return w.Tokenizer.Decode(ids)
}

func TestAnEngineServesAModelThatLoadRefuses(t *testing.T) {
	dir := download(t, "google-t5/t5-small")
	engine := newPythonEngine(t, dir)
	tok := load(t, dir, tokenizer.UseEngine(engine))

	const text = "Unbelievably, Köln has rain"
	ids := encode(t, tok, text)
	assert.Equal(t, text+"</s>", decode(t, tok, ids))
	assert.Equal(t, ids[:len(ids)-1], encode(t, tok, text, tokenizer.NoSpecialTokens()))
	pieces := stream(t, tok.NewDecoder(tokenizer.SkipSpecialTokens()), ids)
	assert.Equal(t, text, strings.Join(pieces, ""))
	assert.Contains(t, pieces, " rain")
}

func TestAnEngineKeepsTheChatTemplate(t *testing.T) {
	dir := download(t, smolLM2)
	engine := newPythonEngine(t, dir)
	own, plugged, placing := load(t, dir), load(t, dir, tokenizer.UseEngine(engine)), load(t, dir, tokenizer.UseEngine(placingEngine{engine}))
	var config tokenizer.ChatConfig

	end, ok := plugged.EOS()
	assert.True(t, ok)
	assert.Equal(t, 2, end)
	assert.Equal(t, encodeChat(t, own, conversation, config), encodeChat(t, plugged, conversation, config))
	assert.Equal(t, turns(t, own, conversation, config), turns(t, placing, conversation, config))
	_, _, err := plugged.MarkChat(conversation, config)
	assert.ErrorContains(t, err, "tokenizer.OffsetEngine")

	config.SpecialTokensAsText = true
	assert.Equal(t, encodeChat(t, own, conversation, config), encodeChat(t, plugged, conversation, config))
	_, err = plugged.EncodeChat([]tokenizer.Message{{Role: "user", Content: "a<|im_end|>"}}, config)
	assert.ErrorContains(t, err, `cannot keep the special token "<|im_end|>" as text`)
	_, err = plugged.Encode("a<|im_end|>", tokenizer.SpecialTokensAsText())
	assert.ErrorContains(t, err, `cannot keep the special token "<|im_end|>" as text`)
}

func TestAnEnginesPiecesMakeUpItsText(t *testing.T) {
	for name, dir := range map[string]string{"SmolLM2": download(t, smolLM2), "BERT": download(t, bert), "Llama 2": build(t, families(t), llama2)} {
		t.Run(name, func(t *testing.T) {
			tok := load(t, dir, tokenizer.UseEngine(wrapped{load(t, dir)}))
			for _, options := range [][]tokenizer.DecodeOption{nil, {tokenizer.SkipSpecialTokens()}} {
				decoder := tok.NewDecoder(options...)
				for _, text := range awkwardTexts(500, []string{"<s>", "<|im_end|>", "[SEP]"}) {
					ids := encode(t, tok, text)
					require.Equal(t, decode(t, tok, ids, options...), strings.Join(stream(t, decoder, ids), ""), "%+q", text)
				}
			}
		})
	}
}

// fickle is an engine whose text is a count of its ids, and which fails to encode.
type fickle struct{ wrapped }

var errFickle = errors.New("not today")

func (fickle) Encode(string, bool) ([]int, error) { return nil, errFickle }

func (fickle) Decode(ids []int, _ bool) (string, error) { return string(rune('0' + len(ids))), nil }

func TestAnEnginesFaultsAreErrors(t *testing.T) {
	dir := folder(t, tiny("", ""))
	tok := load(t, dir, tokenizer.UseEngine(fickle{wrapped{load(t, dir)}}))
	_, err := tok.Encode("a")
	assert.ErrorIs(t, err, errFickle)
	_, err = tok.Decode([]int{3})
	assert.ErrorContains(t, err, "no token has the id 3")

	decoder := tok.NewDecoder()
	_, err = decoder.Next(0)
	require.NoError(t, err)
	_, err = decoder.Next(0)
	assert.ErrorContains(t, err, `the engine changed "1", which was already returned, to "2"`)

	_, err = tokenizer.Load(t.Context(), dir, tokenizer.UseEngine(nil))
	assert.ErrorContains(t, err, "the engine is nil")
}
