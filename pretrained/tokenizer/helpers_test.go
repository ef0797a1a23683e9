package tokenizer_test

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
	"github.com/gallop-ml/gallop/pretrained/tokenizer"
)

const (
	smolLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
	gpt2    = "openai-community/gpt2"
	bert    = "google-bert/bert-base-uncased"
)

// download returns the folder of a model's tokenizer.
func download(t testing.TB, model string) (dir string) {
	t.Helper()
	oracle.Run(t, `
		from huggingface_hub import snapshot_download, utils
		utils.disable_progress_bars()
		names = ["tokenizer*.json", "vocab.*", "merges.txt", "config.json", "special_tokens_map.json", "added_tokens.json"]
		folder = snapshot_download(model, allow_patterns=names)
	`, oracle.Vars{"model": model}).Decode("folder", &dir)
	return dir
}

// folder writes files into a new folder.
func folder(t testing.TB, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o777))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o666))
	}
	return dir
}

// contents reads some of a folder's files.
func contents(t testing.TB, dir string, names ...string) map[string]string {
	t.Helper()
	files := map[string]string{}
	for _, name := range names {
		data, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		files[name] = string(data)
	}
	return files
}

func load(t testing.TB, dir string, options ...tokenizer.LoadOption) *tokenizer.Tokenizer {
	t.Helper()
	tok, err := tokenizer.Load(t.Context(), dir, options...)
	require.NoError(t, err)
	return tok
}

func encode(t testing.TB, tok *tokenizer.Tokenizer, text string, options ...tokenizer.EncodeOption) []int {
	t.Helper()
	ids, err := tok.Encode(text, options...)
	require.NoError(t, err)
	return ids
}

func decode(t testing.TB, tok *tokenizer.Tokenizer, ids []int, options ...tokenizer.DecodeOption) string {
	t.Helper()
	text, err := tok.Decode(ids, options...)
	require.NoError(t, err)
	return text
}

// stream returns the pieces of a text, the last of which is Flush's.
func stream(t testing.TB, decoder *tokenizer.Decoder, ids []int) (pieces []string) {
	t.Helper()
	for _, id := range ids {
		piece, err := decoder.Next(id)
		if err != nil || !utf8.ValidString(piece) {
			require.Fail(t, "a bad piece", "%q at id %d of %v: %v", piece, id, ids, err)
		}
		pieces = append(pieces, piece)
	}
	return append(pieces, decoder.Flush())
}

// reference loads a folder in Python as tok, with one of transformers' classes.
func reference(t testing.TB, class, dir string) *oracle.Session {
	t.Helper()
	return oracle.Run(t, `
		import os, transformers
		os.environ["TOKENIZERS_PARALLELISM"] = "false"
		transformers.logging.set_verbosity_error()
		tok = getattr(transformers, name).from_pretrained(folder)
	`, oracle.Vars{"name": class, "folder": dir})
}

// agree compares everything that a tokenizer does with Python's, on count texts.
func agree(t *testing.T, tok *tokenizer.Tokenizer, py *oracle.Session, count int) {
	t.Helper()
	added := agreeOnTokens(t, tok, py)
	texts := awkwardTexts(count, added)
	py.Run(`ids = tok(texts).input_ids`, oracle.Vars{"texts": texts})
	var ids, bare, asText [][]int
	py.Decode(`ids`, &ids)
	py.Decode(`tok(texts[:len(texts) // 5], add_special_tokens=False).input_ids`, &bare)
	py.Decode(`tok(texts[:len(texts) // 5], split_special_tokens=True).input_ids`, &asText)
	require.Len(t, ids, len(texts))
	for i, text := range texts {
		require.Equal(t, ids[i], encode(t, tok, text), "%+q", text)
		if i < len(bare) {
			require.Equal(t, bare[i], encode(t, tok, text, tokenizer.NoSpecialTokens()), "bare %+q", text)
			require.Equal(t, asText[i], encode(t, tok, text, tokenizer.SpecialTokensAsText()), "as text %+q", text)
		}
	}

	// A model can give any ids, so shuffled ones and random ones must decode alike too.
	sequences := ids[:len(ids)/4]
	random := rand.New(rand.NewPCG(3, 4))
	for _, sequence := range sequences {
		shuffled := append(slices.Clone(sequence), random.IntN(tok.Size()), random.IntN(min(400, tok.Size())))
		random.Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
		sequences = append(sequences, shuffled)
	}
	py.Run(``, oracle.Vars{"sequences": sequences})
	for skip, options := range map[string][]tokenizer.DecodeOption{"False": nil, "True": {tokenizer.SkipSpecialTokens()}} {
		var want []string
		py.Decode(`[tok.decode(s, skip_special_tokens=`+skip+`) for s in sequences]`, &want)
		decoder := tok.NewDecoder(options...)
		for i, sequence := range sequences {
			require.Equal(t, want[i], decode(t, tok, sequence, options...), "%v, skipping: %s", sequence, skip)
			require.Equal(t, want[i], strings.Join(stream(t, decoder, sequence), ""), "streaming %v", sequence)
		}
	}
}

// agreeOnTokens compares the size and the added tokens, and returns those.
func agreeOnTokens(t *testing.T, tok *tokenizer.Tokenizer, py *oracle.Session) (added []string) {
	t.Helper()
	var want struct {
		Size          int
		BOS, EOS, Pad *int
		Added         map[string]int
	}
	py.Decode(`dict(size=len(tok), bos=tok.bos_token_id, eos=tok.eos_token_id, pad=tok.pad_token_id, added=tok.get_added_vocab())`, &want)
	optional := func(id int, ok bool) *int {
		if !ok {
			return nil
		}
		return &id
	}
	assert.Equal(t, want.Size, tok.Size())
	assert.Equal(t, want.BOS, optional(tok.BOS()), "BOS")
	assert.Equal(t, want.EOS, optional(tok.EOS()), "EOS")
	assert.Equal(t, want.Pad, optional(tok.Pad()), "Pad")
	for token, id := range want.Added {
		assert.Equal(t, &id, optional(tok.ID(token)), token)
		added = append(added, token)
	}
	slices.Sort(added)
	return added
}
