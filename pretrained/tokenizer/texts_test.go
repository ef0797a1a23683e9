package tokenizer_test

import (
	"math/rand/v2"
	"strings"
	"unicode/utf8"
)

// fragments are the things that tokenizers get wrong, to be joined at random.
var fragments = [][]string{
	strings.Fields("the The THE a I hello Hello world unbelievably tokenization camelCaseName snake_case HTTPServer x do not ing"),
	{" ", " ", " ", " ", "  ", "   ", "\n", "\n\n", "\r\n", "\r", "\t", " \n", "\n ", "\v", "\f", "\u0085", "\u00a0", "\u1680", "\u180e", "\u2003", "\u2028", "\u2029", "\u202f", "\u3000"},
	{" ", " ", " the", " of", " and", " .", " ,", " ' ", " n't", " 's", " 've", " 're", " 'm", " ?", " !", " do not"},
	strings.Fields("'s 't 're 've 'm 'll 'd 'S 'T 'RE 'Ll 'ſ 'ﬆ ’s n't '' '"),
	strings.Fields("0 7 42 123 1234 1234567 3.14 1,000 -5 ½ ² Ⅷ ٣٤٥ १२३ ０１ 〇 𝟘 \U00010d40 \U00011de0"),
	strings.Fields(`. , ! ? ... -- " ( ) [] {} <> </ /> // \ # ## ##ing $ € ^ ~ _ | @ & ¿ « — 。 ， § ± ⁇ ⹃`),
	strings.Fields("é e\u0301 É ñ ü Å \u212b \u212a ß ẞ İ ı ΟΔΟΣ ς ǅ ﬁ ệ e\u0302\u0323 q\u0307\u0323 \u0301 \u0344 \u0958 \u09c7\u09be \u0f73 \U00010041\u0301 \U00011935\U00011930 a\u1dfa\u0334"),
	strings.Fields("你好 世界 日本語 テスト か\u3099 한국어 \u1112\u1161\u11ab 하\u11ab 豈 𠀀 𫠠 привет Привет مرحبا שָׁלוֹם नमस्ते สวัสดี Ꭰ ꭰ Ა \u1c89 \ua7cb \U00010d50 \U0002ebf0 \U000323b0"),
	strings.Fields("😀 👍🏽 👨‍👩‍👧 🇩🇪 ❤️ 🫩 \x00 \x04 \x1b \x1c \x7f \u00ad \u200b \u200d \u202e \ufeff \ufffd \uffff \ue000 \U0010ffff ▁ ▁▁ Ġ Ċ <0x41> <0x0A>"),
}

// awkwardTexts returns the same texts for the same arguments. tokens are the model's added ones.
func awkwardTexts(count int, tokens []string) []string {
	texts := []string{"", " ", "  ", "\n", "a", " a", "a ", "a" + strings.Repeat("\u0301\u0323", 40), strings.Repeat("a", 100), strings.Repeat("é", 101)}
	for _, token := range tokens {
		texts = append(texts, token, " "+token+" ", "a"+token+"b", "a \t"+token+"\n b", token+token, token+"  "+token, strings.ToLower(token))
	}
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(from []string) string { return from[random.IntN(len(from))] }
	for len(texts) < count {
		var text strings.Builder
		for range 1 + random.IntN(16) {
			fragment := pick(fragments[random.IntN(len(fragments))])
			switch kind := random.IntN(40); {
			case kind < 3 && len(tokens) > 0:
				fragment = pick(tokens)
			case kind == 3 && len(tokens) > 0:
				token := []rune(pick(tokens))
				fragment = string(token[:random.IntN(len(token))])
			case kind == 4:
				fragment = string(random.Int32N(utf8.MaxRune))
			case kind < 9:
				fragment = string(random.Int32N(0x20000 >> random.IntN(8)))
			case kind == 9:
				fragment = strings.Repeat(fragment, random.IntN(40))
			}
			text.WriteString(fragment)
		}
		texts = append(texts, text.String())
	}
	return texts
}
