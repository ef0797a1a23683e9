package pipeline

import (
	"math/rand/v2"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
)

// everyCharacter puts each character of the planes that are in use between left and right, in a few texts.
func everyCharacter(left, right string) (texts []string) {
	for _, block := range [][2]rune{{0, 0x10000}, {0x10000, 0x20000}, {0x2a600, 0x2a800}, {0x2b700, 0x2b940}, {0x2ce00, 0x2cf00}, {0x2eb00, 0x2fb00}, {0x31300, 0x31400}, {0x32300, 0x33500}, {0xe0000, 0xe0200}} {
		for start := block[0]; start < block[1]; start += 64 {
			var text strings.Builder
			for r := start; r < start+64 && utf8.ValidRune(r); r++ {
				text.WriteString(left + string(r) + right)
			}
			if text.Len() > 0 {
				texts = append(texts, text.String())
			}
		}
	}
	return texts
}

func randomTexts(count int, alphabet string) (texts []string) {
	letters := []rune(alphabet)
	random := rand.New(rand.NewPCG(1, 2))
	for range count {
		text := make([]rune, 1+random.IntN(12))
		for i := range text {
			text[i] = letters[random.IntN(len(letters))]
		}
		texts = append(texts, string(text))
	}
	return texts
}

// python builds a component in Python, and returns it with what call makes of each text.
func python[T any](t *testing.T, expression, call string, texts []string) (c component, results []T) {
	t.Helper()
	py := oracle.Run(t, `
		from tokenizers import Regex
		from tokenizers.normalizers import NFC, NFD, BertNormalizer, Lowercase
		from tokenizers.pre_tokenizers import BertPreTokenizer, Digits, Split
		part = `+expression, oracle.Vars{"texts": texts})
	var state []byte
	py.Decode("part.__getstate__()", &state)
	py.Decode("["+call+" for text in texts]", &results)
	require.Len(t, results, len(texts))
	return components("", "", gjson.ParseBytes(state))[0], results
}

func TestNormalizersAgreeOnEveryCharacter(t *testing.T) {
	marks := randomTexts(3000, "aeAoω\u0301\u0302\u0308\u0313\u0323\u031b\u0334\u0345\u0344\u1dfa\u1100\u1161\u11a8가\u09c7\u09be\u0dd9\u0dcf\u0dca\u0f71\u0f73ệ")
	var decomposed []string
	_, decomposed = python[string](t, "NFD()", "part.normalize_str(text)", everyCharacter("", ""))
	for expression, texts := range map[string][]string{
		"NFC()":                           append(append(everyCharacter("a\u0345", "\u0301"), marks...), decomposed...),
		"NFD()":                           append(everyCharacter("", "\u0334"), marks...),
		"Lowercase()":                     everyCharacter("", ""),
		"BertNormalizer()":                append(everyCharacter("", ""), marks...),
		"BertNormalizer(lowercase=False)": everyCharacter("", ""),
	} {
		t.Run(expression, func(t *testing.T) {
			c, want := python[string](t, expression, "part.normalize_str(text)", texts)
			normalize, err := newNormalizer(c)
			require.NoError(t, err)
			for i, s := range texts {
				require.Equal(t, []rune(want[i]), []rune(normalize(text{s: s}).s), "%+q", s)
			}
		})
	}
}

func agreeOnWords(t *testing.T, expression string, texts []string) {
	t.Helper()
	c, want := python[[]string](t, expression, "[word for word, _ in part.pre_tokenize_str(text)]", texts)
	split, err := newPreTokenizer(c)
	require.NoError(t, err)
	for i, s := range texts {
		words := []string{}
		split(text{s: s}, func(word text) { words = append(words, word.s) })
		require.Equal(t, want[i], words, "%s on %+q", expression, s)
	}
}

func TestPreTokenizersAgreeOnEveryCharacter(t *testing.T) {
	texts := everyCharacter("", "")
	for _, expression := range []string{
		"BertPreTokenizer()",
		"Digits()",
		`Split(Regex(r"\p{Lu}+|\p{Ll}+|\p{L}+|\p{M}+|\d+|\p{N}+|\p{P}+|\p{S}+|\s+|\p{Z}+|\p{C}+"), "isolated")`,
		`Split(Regex(r"(?i:s|t|r|e|v|m|l|d|k|i)"), "isolated")`,
	} {
		agreeOnWords(t, expression, texts)
	}
}

func TestSplitsAgree(t *testing.T) {
	texts := randomTexts(1000, "  \n\r\t\u00a0aabAB'''sSſtlL12٣.-/é\u0301ǅ好")
	for _, regex := range []string{
		gpt2Words,
		// Mistral's since Nemo, which tells the cases apart
		`[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+`,
		`\p{Lu}*\p{Ll}+(?i:'s|'t|'ll)?|\p{N}{2,}|\P{L}{2}`,
		`(a|ab)(b|)A?|[\-\.]\D|.(?=\d\d|B)|[^\S\n]+|[一-龥b-t]{1,2}`,
	} {
		agreeOnWords(t, `Split(Regex(r"`+regex+`"), "isolated")`, texts)
	}
	for _, behavior := range []string{"isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"} {
		for _, invert := range []string{"False", "True"} {
			agreeOnWords(t, `Split(Regex(r"\s|\d+"), "`+behavior+`", `+invert+`)`, texts[:300])
			agreeOnWords(t, `Split("'", "`+behavior+`", `+invert+`)`, texts[:300])
		}
	}
	agreeOnWords(t, "Digits(individual_digits=True)", texts)
}
