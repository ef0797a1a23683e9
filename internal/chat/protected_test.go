package chat

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRenderProtectedFindsTheInputsSpecialTokens(t *testing.T) {
	const first = `{% set m = messages[0] %}`
	for _, c := range []struct {
		source  string
		message json.RawMessage
		want    string // with the places in «»
	}{
		{`<|{{ m.role }}|>{{ m.content }}<|end|>`, user("a"), "<|user|>a<|end|>"},
		{`<|{{ m.role }}|>{{ m.content|trim }}<|end|>`, user(" <|end|>é</s></s> "), "<|user|>«<|end|>»é«</s>»«</s>»<|end|>"},
		{`<|{{ m.role }}|>`, message("end", ""), "«<|end|>»"},
		{`{{ m.content }}></s>`, user("</s"), "«</s>»</s>"},
		{`{{ m.content|join }}`, []byte(`{"content": ["<|e", "nd|>"]}`), "«<|end|>»"},
		{`{{ m.content|replace('x', '')|replace('y', '<s>') }}`, user("</xs>y"), "«</s>»<s>"},
		{`{{ ('<S>' + m.content)|lower }}`, user("</S>"), "<s>«</s>»"},
		{`{{ m.content[::-1] }}{{ m.content[:0] }}<s>`, user(">s<"), "«<s>»<s>"},
		{`{{ ['<s>', m]|tojson }}`, []byte(`{"</s>": "\u003cs>"}`), `["<s>", {"«</s>»": "«<s>»"}]`},
		{`{{ m }}{% for k in m %}{{ k }}{% endfor %}`, []byte(`{"</s>": ["<s>"]}`), `{'«</s>»': ['«<s>»']}«</s>»`},
		{`{% macro f(s) %}<s>{{ s }}{% endmacro %}{% set a %}{{ f(m.content) }}{% endset %}{{ a.split('-')[0] * 2 }}`, user("<s>-"), "<s>«<s>»<s>«<s>»"},
		{`{{ tools[0].about }}{{ bos_token }}{{ m.content if m.content == '<s>' }}`, user("<s>"), "«[Q]»<s>«<s>»"},
	} {
		in := conversation(c.message)
		in.Tools = []json.RawMessage{[]byte(`{"about": "[Q]"}`)}
		text, literal, err := parse(t, first+c.source).RenderProtected(in, specialTokens)
		require.NoError(t, err, c.source)
		for _, s := range slices.Backward(literal) {
			text = text[:s.Start] + "«" + text[s.Start:s.End] + "»" + text[s.End:]
		}
		assert.Equal(t, c.want, text, c.source)
	}
}
