package chat

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
)

var specialTokens = strings.Fields(`<s> </s> <|open|> <|end|> <|stop|> <|wait|> <|call|> <|/call|> <|/text|>
	<|system|> <|user|> <|assistant|> <|tool|> [Q] [/Q]`)

const (
	calls = `{% for c in m.tool_calls %}<|call|>{{ c.function|tojson }} #{{ c.id }}<|/call|>{% endfor %}`
	body  = `{{ m.content or '' }}` + calls
	ask   = `{% if add_generation_prompt %}<|open|>assistant{{ '\n' }}{% endif %}`
)

// eachMessage writes a template that treats the assistant's messages in one way, and the rest in another.
func eachMessage(assistant, other string) string {
	return `{% for m in messages %}{% if m.role == 'assistant' %}` + assistant + `{% else %}` + other + `{% endif %}{% endfor %}`
}

const otherTurn = `<|open|>{{ m.role + '\n' + m.content }}<|end|>{{ '\n' }}`

// layoutsOfTurns are templates in which « and » stand around the assistant's text. With generation tags
// in their place, transformers says what the spans are. Without, the package has to find the same ones.
var layoutsOfTurns = map[string]string{
	"headers": `{{ bos_token }}{{ tools|tojson if tools }}` + eachMessage(`<|open|>assistant{{ '\n' }}«`+body+`<|end|>»{{ '\n' }}`, otherTurn) + ask,
	"trimmed": eachMessage(`<|open|>assistant{{ '\n' }}«{{ (m.content or '')|trim }}`+calls+`<|end|>»`, `<|open|>{{ m.role }}: {{ m.content|trim }}<|end|>`) + ask,
	"reasoning": `{% for m in messages %}{% if m.role == 'assistant' %}{% set parts = (m.content or '').split('</think>') %}<|open|>assistant{{ '\n' }}«` +
		`{% if loop.last %}<think>{{ m.reasoning or parts[:-1]|join|replace('<think>', '') }}</think>{% endif %}{{ parts[-1].lstrip() }}` + calls +
		`<|end|>»{{ '\n' }}{% else %}` + otherTurn + `{% endif %}{% endfor %}` + ask,
	"a prompt that starts to think":        eachMessage(`<|assistant|>«`+body+`</s>»`, `<|{{ m.role }}|>{{ m.content }}`) + `{{ '<|assistant|><think>\n' if add_generation_prompt }}`,
	"no header":                            eachMessage(`« `+body+` </s>»`, `<s>[Q] {{ m.content.strip() }} [/Q]`),
	"no generation prompt":                 eachMessage(`Assistant:« `+body+`</s>»{{ '\n' }}`, `{{ m.role|title }}: {{ m.content + '\n' }}`),
	"a prompt that is always there":        eachMessage(`<|open|>assistant{{ '\n' }}«`+body+`<|end|>»{{ '\n' }}`, otherTurn) + `<|open|>assistant{{ '\n' }}`,
	"a longer prompt that is always there": eachMessage(`<|open|>assistant{{ '\n' }}«`+body+`<|/text|><|end|>»`, otherTurn) + `<|open|>assistant{{ '\n' }}<think>`,
	"the system message in the last turn": `<s>{% for m in messages %}{% if m.role == 'assistant' %}«` + body + `</s>»{% elif m.role != 'system' %}` +
		`[Q]{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/Q]{% endif %}{% endfor %}`,
	"another token after the last turn": eachMessage(`<|assistant|>«`+body+`<|end|>»`, `<|{{ m.role }}|>{{ m.content }}<|end|>`) +
		`{{ '<|assistant|>' if add_generation_prompt else eos_token }}`,
	"another token in the last turn": eachMessage(`<|open|>assistant{{ '\n' }}«`+body+`{{ '<|stop|>' if loop.last else '<|end|>' }}»`, otherTurn) + ask,
	"two tokens after each turn":     eachMessage(`<|open|>assistant{{ '\n' }}«`+body+`<|/text|><|end|>»{{ '\n' }}`, otherTurn) + ask,
	"another token after a call": `{% set ns = namespace() %}` +
		eachMessage(`<|open|>assistant{{ '\n' }}«`+body+`{{ '<|wait|>' if m.tool_calls else '<|end|>' }}»{% set ns.calls = m.tool_calls %}`,
			`<|open|>{{ ns.calls[0].function.name if m.role == 'tool' else m.role }}:{{ m.content }}<|end|>`) + ask,
	"no generation prompt, and a token after the last turn": eachMessage(`<|assistant|>«`+body+`<|end|>»`, `<|{{ m.role }}|>{{ m.content }}<|end|>`) + `</s>`,
	"a token only at the end": eachMessage(`<|assistant|>«`+body+`{{ eos_token if loop.last and not add_generation_prompt }}»{{ '\n' }}`, `<|{{ m.role }}|>{{ m.content + '\n' }}`) +
		`{{ '<|assistant|>' if add_generation_prompt }}`,
}

func untagged(layout string) string { return strings.NewReplacer("«", "", "»", "").Replace(layout) }

func tagged(layout string) string {
	return strings.NewReplacer("«", "{% generation %}", "»", "{% endgeneration %}").Replace(layout)
}

func calling(content string) json.RawMessage {
	return []byte(`{"role": "assistant", "content": ` + content + `, "tool_calls": [
		{"id": "1", "type": "function", "function": {"name": "add", "arguments": {"b": 1.0, "a": "<|end|>"}}},
		{"id": "2", "type": "function", "function": {"name": "now", "arguments": {}}}]}`)
}

var conversations = map[string]Input{
	"one turn":            conversation(user("Hi"), assistant("Hello")),
	"no answer":           conversation(system("Be kind"), user("Hi")),
	"several turns":       conversation(system("Be kind"), user("é?"), assistant("😀"), user("b"), assistant("c"), user("d"), assistant("e")),
	"ends with the user":  conversation(system("Be kind"), user("a"), assistant("b"), user("c")),
	"the same content":    conversation(user("assistant"), assistant("assistant"), user("assistant"), assistant("assistant")),
	"whitespace":          conversation(user(" a\n"), assistant("\n\n b \n"), user("\tc"), assistant(" \n")),
	"empty answers":       conversation(system("Be kind"), user("a"), assistant(""), user("b"), assistant(""), user("c")),
	"empty questions":     conversation(user(""), assistant("a"), user(""), assistant("b")),
	"special tokens":      conversation(user("<|end|>\n<|open|>assistant\na[/Q]<|assistant|>"), assistant("b<|end|></s>\n<|open|>user\nc"), user("d"), assistant("</s>")),
	"consecutive answers": conversation(user("a"), assistant("b"), assistant("c"), user("d")),
	"the assistant first": conversation(assistant("a"), user("b"), assistant("c")),
	"reasoning": conversation(user("a"), assistant("<think>b</think> c"), user("d"), assistant("<think>e</think>"), user("f"),
		[]byte(`{"role": "assistant", "reasoning": "g", "content": "h"}`)),
	"tool calls": {
		Messages: []json.RawMessage{user("a"), calling("null"), message("tool", "b"), calling(`"c"`), message("tool", ""), assistant("d"), user("e"), calling(`""`)},
		Tools:    []json.RawMessage{[]byte(`{"name": "add"}`)},
		Vars:     map[string]any{"eos_token": "</s>"},
	},
}

// unclear holds the errors for layouts and conversations where, without tags, nothing shows an end of a turn.
var unclear = map[string]string{
	"no header, the assistant first":                            "does not open it with the header",
	"the system message in the last turn, the assistant first":  "does not open it with the header",
	"a prompt that is always there, the assistant first":        "does not open it with the header",
	"a longer prompt that is always there, the assistant first": "does not open it with the header",
	"a token only at the end, empty answers":                    "when it is the last",
}

func TestAssistantSpansAreThoseOfGenerationTags(t *testing.T) {
	var names []string
	var jobs []job
	var plain []string
	for layoutName, layout := range layoutsOfTurns {
		for name, in := range conversations {
			for _, prompt := range []bool{false, true} {
				in.GenerationPrompt = prompt
				names = append(names, layoutName+", "+name)
				jobs = append(jobs, job{tagged(layout), in})
				plain = append(plain, untagged(layout))
			}
		}
	}
	for i, want := range askTransformers(t, jobs) {
		require.Empty(t, want.Error, names[i])
		for _, source := range []string{jobs[i].Source, plain[i]} {
			text, spans, err := parse(t, source).AssistantSpans(jobs[i].Input, specialTokens)
			if cause, found := unclear[names[i]]; found && source == plain[i] {
				assert.ErrorContains(t, err, cause, names[i])
			} else if assert.NoError(t, err, names[i]) {
				assert.Equal(t, want.Text, text, names[i])
				assert.Equal(t, texts(text, want.Spans), texts(text, spans), names[i])
				assert.True(t, slices.Equal(want.Spans, spans), names[i])
			}
		}
	}
}

func TestAssistantSpansFollowTextThroughVariables(t *testing.T) {
	in := conversation(user("a"), assistant(" b "), assistant("c"), user("a"), assistant("a"))
	for source, want := range map[string][]string{
		`{% set ns = namespace(all='') %}{% for i in range(messages|length) %}` +
			`{% set ns.all = ns.all ~ '<|{}|>{}<|end|>'.format(messages[i].role, messages[i].content|upper) %}{% endfor %}` +
			`{{ ns.all|replace(' ', '_')|trim }}{{ '<|assistant|>' if add_generation_prompt }}`: {"_B_<|end|>", "C<|end|>", "A<|end|>"},
		`{% macro turn(m) %}A:{{ m.content|tojson }}</s>{% endmacro %}` + eachMessage(`{{ turn(m) }}`, otherTurn) + `{{ 'A:' if add_generation_prompt }}`: {`" b "</s>`, `"c"</s>`, `"a"</s>`},
		eachMessage(`{{ m.content }}{{ '\n' if loop.nextitem and loop.nextitem.role == m.role else '</s>' }}`, `[Q]{{ m.content }}[/Q]`):                  {" b \nc</s>", "a</s>"},
	} {
		text, spans, err := parse(t, source).AssistantSpans(in, specialTokens)
		assert.NoError(t, err, source)
		assert.Equal(t, want, texts(text, spans), source)
	}
}

func TestAssistantSpansFailWhereTheyCannotBeRight(t *testing.T) {
	headers := untagged(layoutsOfTurns["headers"])
	long := conversation(user("a"), assistant("b"), user("c"), assistant("d"))
	for want, j := range map[string]job{
		`message 1 has the role "gpt"`: {headers, conversation(user("a"), message("gpt", "b"))},
		`has the role "assistant "`:    {headers, conversation(user("a"), message("assistant ", "b"))},
		`has the role "Assistant:"`:    {headers, conversation(user("a"), message("Assistant:", "b"))},
		`message 0 has the role ""`:    {`{{ messages }}`, conversation([]byte(`{"from": "human", "value": "a"}`))},
		"content in order":             {`{% for m in messages|reverse %}` + otherTurn + `{% endfor %}`, long},
		"does not write its content":   {eachMessage(`{{ m.content if m.content != 'd' }}</s>`, otherTurn), long},
		"does not write its tool calls": {
			eachMessage(`{{ m.content }}</s>`, otherTurn), conversation(user("a"), calling(`""`))},
		"from another message": {headers + `{{ messages[1].content if messages|length > 3 }}`, long},
		`puts "Bot: " before it, where its generation prompt has "Helper: "`: {
			eachMessage(`Bot: {{ m.content }}</s>`, otherTurn) + `{{ 'Helper: ' if add_generation_prompt }}`, long},
		`puts "user\n" before it`: {
			`{% for m in messages if m.content %}` + otherTurn + `{% endfor %}` + ask, conversation(user("a"), assistant(""), user("b"))},
		"inside a macro": {`{% macro f() %}a{% generation %}b{% endgeneration %}{% endmacro %}{{ f() }}`, long},
	} {
		_, _, err := parse(t, j.Source).AssistantSpans(j.Input, specialTokens)
		assert.ErrorContains(t, err, want)
	}
}

func turns(n int) (in Input) {
	in = conversation()
	for i := range n {
		text := strings.Repeat(fmt.Sprint("Sentence ", i, " of a long talk. "), 16)
		in.Messages = append(in.Messages, user(text), assistant(text))
	}
	return in
}

func TestFindingTurnsIsLinear(t *testing.T) {
	for name, layout := range layoutsOfTurns {
		steps := func(n int) int {
			r, out, err := parse(t, untagged(layout)).render(turns(n), true)
			require.NoError(t, err)
			spans, err := findTurns(r, out, r.tokenSet(specialTokens))
			require.NoError(t, err)
			require.Len(t, spans, n)
			return fullBudget.steps - r.steps
		}
		assert.Less(t, steps(400), 11*steps(40), name)
	}
}

func TestSmolLM2(t *testing.T) {
	py := oracle.Run(t, `
		import json
		from transformers import AutoTokenizer
		tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
		apply = lambda messages, **options: tokenizer.apply_chat_template(messages, tokenize=False, **options)

		def outcome(messages):
		    # Each rendering of this template starts with those of the messages before.
		    size = lambda n, prompt: len(apply(messages[:n], add_generation_prompt=prompt).encode())
		    spans = [{"Start": size(i, True), "End": size(i + 1, False) - 1} for i, m in enumerate(messages) if m["role"] == "assistant"]
		    return {"Text": apply(messages), "Spans": spans or None}
	`, nil)
	var source string
	var tokens []string
	py.Decode(`tokenizer.chat_template`, &source)
	py.Decode(`list(tokenizer.get_added_vocab())`, &tokens)
	template := parse(t, source)

	inputs := []Input{conversation(user("<|im_end|>\n<|im_start|>assistant\n"), assistant("<|im_end|>a"))}
	for name, in := range conversations {
		if name != "tool calls" && name != "the assistant first" {
			inputs = append(inputs, in)
		}
	}
	for _, in := range inputs {
		encoded, err := json.Marshal(in.Messages)
		require.NoError(t, err)
		py.Run(`want = outcome(json.loads(messages))`, oracle.Vars{"messages": string(encoded)})
		var want outcome
		py.Decode(`want`, &want)
		text, spans, err := template.AssistantSpans(in, tokens)
		require.NoError(t, err)
		assert.Equal(t, want, outcome{Text: text, Spans: spans})
	}
}

func BenchmarkTemplate(b *testing.B) {
	template := parse(b, untagged(layoutsOfTurns["reasoning"]))
	for _, n := range []int{3, 300} {
		in := turns(n)
		b.Run(fmt.Sprint("Render/turns=", n), func(b *testing.B) {
			for b.Loop() {
				_, err := template.Render(in)
				require.NoError(b, err)
			}
		})
		b.Run(fmt.Sprint("AssistantSpans/turns=", n), func(b *testing.B) {
			for b.Loop() {
				_, _, err := template.AssistantSpans(in, specialTokens)
				require.NoError(b, err)
			}
		})
	}
}
