package chat

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestARunawayTemplateIsStopped(t *testing.T) {
	const many = `{% set ns = namespace(v='ab', l=[0]) %}{% for i in range(100000) %}`
	for source, want := range map[string]string{
		`{% set r = range(999) %}{% for a in r %}{% for b in r %}{% for c in r %}{% endfor %}{% endfor %}{% endfor %}`: "steps",
		`{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(99) }}`:                                      "more than",
		`{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}`:                                                              "nested more than 200 deep",
		many + `{% set ns.v = ns.v ~ ns.v %}{% endfor %}`:                                                              "MiB",
		many + `{% set ns.l = ns.l + ns.l %}{% endfor %}`:                                                              "MiB",
		many + `{% set ns.v = ns.v.replace('a', ns.v) %}{% endfor %}`:                                                  "more than",
		many + `{% set ns.l = [ns.l] %}{{ ns.l if i == 300 }}{% endfor %}`:                                             "nested more than 200 deep",
		many + `{% set ns.l = [ns.l, ns.l] %}{{ ns.l == ns.l if i == 99 }}{% endfor %}`:                                "steps",
		many + `{% set ns.l = [ns.l, ns.l] %}{{ ns.l|tojson if i == 99 }}{% endfor %}`:                                 "steps",
		`{% set s = 'a' * 999999 %}` + many + `{{ 'b' in s }}{% endfor %}`:                                             "steps",
		`{{ 'ab' * 9223372036854775807 }}`:                                                                             "MiB",
		`{{ [1]|tojson(indent=99999999999) }}`:                                                                         "MiB",
	} {
		template := parse(t, source)
		template.budget = budget{steps: 1_000_000, bytes: 16 << 20}
		_, err := template.Render(conversation(user("a")))
		assert.ErrorContains(t, err, want, source)
	}
}

func TestASourcePastALimitIsRefused(t *testing.T) {
	for want, source := range map[string]string{
		"the limit is 1048576":      strings.Repeat("a", maxSource+1),
		"not UTF-8":                 "\xff",
		"more than 2000 tokens":     "{{ 1" + strings.Repeat(" + 1", 2000) + " }}",
		"nested more than 200 deep": strings.Repeat("{% if a %}", 300),
		"it is nested":              "{{ " + strings.Repeat("(", 300) + " }}",
	} {
		_, err := Parse(source)
		assert.ErrorContains(t, err, want)
	}
}

func FuzzTemplate(f *testing.F) {
	for _, layout := range layoutsOfTurns {
		f.Add(untagged(layout))
	}
	f.Fuzz(func(t *testing.T, source string) {
		template, err := Parse(source)
		if err != nil {
			assert.NotRegexp(t, "runtime error|compiling", err.Error())
			return
		}
		template.budget = budget{steps: 100_000, bytes: 1 << 20}
		in := conversation(user("§"), assistant("a"), user("§"), assistant(""), user("§"))
		text, spans, err := template.AssistantSpans(in, specialTokens)
		if err != nil {
			assert.NotRegexp(t, "runtime error|interface conversion", err.Error())
		}
		if !template.generation && !strings.Contains(source, "§") {
			assert.NotContains(t, strings.Join(texts(text, spans), ""), "§")
		}
	})
}
