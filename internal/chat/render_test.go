package chat

import (
	"encoding/json"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/testing/oracle"
)

// awkward has values on which Go and Python tend to differ.
func awkward() Input {
	in := conversation(
		system("\u00a0\x1f Stra\u00dfe ΟΔΟΣ o'neil-x \u0085"),
		user("{{ 7 * 7 }} {% if x %} {# #} \\n 'a' \"b\" <c> & \x7f\u2028😀\r\nz"),
		[]byte(`{"role": "assistant", "content": null, "items": 1, "pop": 2, "_x": 3, "z": 1, "z": 4,
			"numbers": [1, 1.0, -0.0, -0, 1e16, 1e15, 1e-5, 0.0001, 1.5e300, 1e999, 9007199254740993], "empty": [{}, [], ""]}`),
	)
	in.Tools = []json.RawMessage{[]byte(`{"type": "function", "function": {"name": "f", "b": "é<\ud83d\ude00>", "a": [true, null, {"y": 1, "X": 2}]}}`)}
	in.Vars["options"] = json.RawMessage(`{"z": 1, "a": [2.5]}`)
	in.Vars["names"] = []string{"b", "A", "a", "C"}
	return in
}

func TestConstructsRenderAsInTransformers(t *testing.T) {
	sources := []string{
		// Whitespace.
		"a\n", "a\n\n", "a\r\nb\rc\r\n", "  {% if true %}\n  a\n  {% endif %}\n  b", "{{ 1 }} {% if true %} a{% endif %}",
		"a {{ 1 }}{{- 2 }} {{ 3 -}}{{ 4 }} b", "a \n{%+ if true +%}\n b {%- endif -%}\u00a0\n c", "a\n  {# c #}\nb {#- c -#} c",
		"a\n {% raw %}\n{{ x }} {% if %}\n {% endraw %}\nb", "{% raw -%} a {%- endraw -%} b", "{{ '}}' }}{{ {'a': {'b': 1}}}}{{ '%}' }}",
		// Literals.
		`{{ 'a\tb\r\x41\u00e9\U0001F600\101\0\d\'' "c" '\\n' }}`, "{{ 'a\nb\\\nc' }}", `{{ 1_000 }} {{ 1e3 }} {{ 2.50 }} {{ null }}|{{ None }} {{ True }}`,
		`{{ (1,) }} {{ () }} {{ 1, 'a' }} {{ [1, 'a', none, [x]] }} {{ {'b': 1, 'a': "it's",} }}`,
		// Printing and tojson.
		`{{ messages }}`, `{{ tools }} {{ documents }} {{ options }}`, `{{ messages|tojson }}`, `{{ tools|tojson(indent=2) }}`,
		`{{ messages|tojson(indent=0) }}`, `{{ tools|tojson(indent='\t', sort_keys=true) }}`, `{{ messages|tojson(true) }}`,
		`{{ tools|tojson(separators=(',', ':')) }}`, `{{ '<a>' + '<b>'|tojson|safe + '&' }}{{ '<' ~ '>'|safe }}{{ '<' + ''|safe }}`,
		// Operators.
		`{{ 'a' ~ 1 * 2 ~ none }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 7 % -3 }} {{ 1 / 4 }} {{ 4 / 2 }} {{ true + true }} {{ -1|string ~ 2 }}`,
		`{{ 1 < 2 < 2 }} {{ 3 > 2 > 1 }} {{ 1 == 1.0 == true }} {{ [1] == (1,) }} {{ not 1 == 2 }} {{ 1 + 2 is odd }} {{ 'a' not in 'b' }}`,
		`{{ '' or 0 or 'c' }} {{ 'a' and [] }} {{ 'a' if false }}|{{ 'ab' * 2 }}{{ 2 * [0] }}{{ 'a' * -1 }} {{ x in [] }} {{ 1 in x }}`,
		`{{ messages[2].numbers[-1] == 9007199254740992.0 }} {{ [1, 2] < [1, 3] }} {{ 'é' > 'z' }}`,
		// Attributes, items and slices.
		`{{ messages[2]['items'] }} {{ messages[2].items is callable }} {{ messages[2].pop }}|{{ messages[2]['pop'] }} {{ messages[2]._x }}`,
		`{{ 'y' if messages[0]['items'] }} {{ 'y' if messages[0]['update'] }} {{ messages.0.role }} {{ messages['role'] }} {{ 'a'.b }} {{ none.b }} {{ messages[9] }}`,
		`{% set s = messages[1].content %}{{ s[-4] }}|{{ s[::-1] }}|{{ s[-99:3] }}|{{ s[5:2] }}|{{ s[none:none:7] }}|{{ names[9:0:-2] }}|{{ s|length }}`,
		`{{ messages[0].get('x') }} {{ messages[0].get('x', 1) }} {{ options.keys()|list }} {{ options.values()|list }} {{ options.items()|list }}`,
		// Strings.
		`{% set s = messages[0].content %}[{{ s|trim }}][{{ s.lstrip() }}][{{ s.rstrip(none) }}][{{ 'xyax'.strip('yx') }}]{{ s.split() }}{{ s.split(none, 1) }}`,
		`{% set s = messages[0].content %}{{ s|upper }}{{ s|lower }}{{ s|title }}{{ s.title() }}{{ s.strip()|capitalize }}{{ 'ßA'.capitalize() }}{{ 'ΑΣ'|capitalize }}`,
		`{{ 'a,b,,c'.split(',', 1) }}{{ 'a,b,,c'.rsplit(',', maxsplit=2) }}{{ 'aaa'.rsplit('aa') }}{{ messages[1].content.splitlines() }}{{ 'é,é'.find(',') }}{{ 'é,é'.rfind('é') }}`,
		`{{ 'ab'.startswith(('x', 'a')) }}{{ 'ab'.endswith('') }}{{ 'aaa'.replace('a', 'b', 2) }}{{ 11|replace(1, 2) }}{{ '-'.join(names) }}{{ 'aaa'.count('aa') }}`,
		`{{ 'ab'.removeprefix('a') }}{{ 'ab'.removesuffix('a') }}{{ '{{{}}} {} {n}'.format('{}', [1], n=2) }}{{ '{1}{0}'.format(1, 2) }}`,
		`{{ 'a\n\nb\n'|indent }}|{{ 'a\n\nb'|indent(2, true) }}|{{ 'a\n\nb'|indent('>', blank=true) }}|{{ ''|indent(first=true) }}`,
		// Filters and tests.
		`{{ names|sort }}{{ names|sort(reverse=true) }}{{ names|sort(case_sensitive=true) }}{{ names|unique|list }}{{ names|max }}{{ names|min }}{{ names|reverse|list }}`,
		`{{ messages|sort(attribute='role')|map(attribute='role')|join(',') }}{{ tools[0].function.a[2]|dictsort }}{{ tools|map(attribute='function.a.0')|list }}`,
		`{{ messages|selectattr('role', 'in', ['user'])|list|length }}{{ messages|rejectattr('content')|map(attribute='z')|first }}{{ names|reject('eq', 'a')|map('upper')|list }}`,
		`{{ 'y' if []|select }} {{ none|selectattr('a')|list }} {{ messages|map(attribute='z', default=0)|list }} {{ messages|join('', 'role') }} {{ 'abc'|last }}{{ options|first }}`,
		`{{ x|default('d') }}{{ none|default('d') }}{{ ''|d('d', true) }}{{ x|length }}{{ x|list }}{{ x|items|list }}{{ x|trim }}{{ none|string }}`,
		`{{ ' 12 '|int }} {{ '1.9'|int }} {{ 'x'|int }} {{ 'x'|float(2) }} {{ -1.9|int }} {{ none|int }} {{ '1e3'|float }} {{ true|float }}`,
		`{% for v in [x, none, true, 1, 1.0, '', [], (), {}, range(1), {}.keys(), []|select, ''|safe, namespace()] %}` +
			`{{ [v is defined, v is none, v is boolean, v is integer, v is number, v is string, v is mapping, v is sequence, v is iterable, v is true, v is sameas true, not v] }}{% endfor %}`,
		`{{ 4 is divisibleby 2 }}{{ 3 is not even }}{{ 1 is in [1] }}{{ 1 is ge(2) }}{{ x is defined and true }}`,
		// Loops and scopes.
		`{% for m in messages if m.role != 'user' %}{{ [loop.index, loop.revindex0, loop.first, loop.last, loop.length, loop.previtem is defined] }}{% endfor %}`,
		`{% for k, v in options.items() if k != 'z' %}{{ k }}{{ v }}{% endfor %}{% for a, b, c in ['abc'] %}{{ c }}{% endfor %}{% set a, b = 1, 2 %}{{ b }}`,
		`{% set a = 0 %}{% for i in range(3) %}{{ a }}{{ b }}{% set a = i + 1 %}{% set b = a %}{% endfor %}{{ a }}{{ b }}{{ i }}`,
		`{% for i in range(9, 0, -2) %}{% if i == 7 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}{{ i }}{% endfor %}`,
		`{% for i in [] %}a{% else %}{% set b = 1 %}{{ b }}{% endfor %}{{ b }}{% for c in x %}a{% endfor %}`,
		`{% for i in [1] %}[{{ bos_token }}]{% endfor %}{% set bos_token = 'b' %}`,
		`{% set ns = namespace(a=1) %}{% for i in [1, 2] %}{% set ns.a = ns.a + i %}{% endfor %}{% set ns.b %}x{% endset %}{{ ns.a }}{{ ns.b }}`,
		`{% set a | trim | upper %} {% set b = 1 %}x{{ b }} {% endset %}[{{ a }}{{ b }}]{{ dict(options, y=1, b=2, **{'a': 3}) }}`,
		`{% macro f(a, b='x,y', c=a) %}{{ a }}{{ b }}{{ c }}{{ g }}{% set g = 5 %}{% endmacro %}{% set g = 4 %}{{ f(1) }}|{{ f(c=1, a=2) }}|{{ f(1, x) }}|{{ f()|length }}{{ g }}`,
		`{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(3) }}{% set filter, item, write = 1, 2, 3 %}{{ item|string }}`,
		`{% generation %}{% set a = 1 %}{{ a }}{% endgeneration %}{{ a }}`,
	}
	var jobs []job
	for _, source := range sources {
		jobs = append(jobs, job{source, awkward()})
	}
	for i, want := range askTransformers(t, jobs) {
		require.Empty(t, want.Error, sources[i])
		got, err := jobs[i].render()
		assert.NoError(t, err, sources[i])
		assert.Equal(t, want.Text, got, sources[i])
	}
}

func TestWhatFailsInTransformersFails(t *testing.T) {
	cases := [][2]string{
		{"a\n{{ 'a' + messages[2].content }}", "line 2 of the chat template: the operator + cannot take values of types str and none"},
		{"{% macro f() %}\n{% endmacro %}\n{{ f() + x }}", "line 3"},
		{"{% if false %}\n{% elif x.y %}{% endif %}", `line 2 of the chat template: it reads "y" of an undefined value`},
		{`{{ raise_exception('Roles must alternate') }}`, "it rejects the conversation: Roles must alternate"},
		{`{{ 'a' ~ 1 + 2 }}`, "types str and int"},
		{`{{ 'a' in none }}`, "type none"},
		{`{% for x in none %}{% endfor %}`, "loops over a value of type none"},
		{`{{ none|length }}`, "no length"},
		{`{{ names|select|length }}`, "generator has no length"},
		{`{{ x|tojson }}`, "type undefined"},
		{`{{ names.append(1) }}`, "would change a list"},
		{`{{ options.pop('z') }}`, "would change a list or a dict"},
		{`{% set options.a = 1 %}`, "not a namespace"},
		{`{% for a, b in [[1]] %}{% endfor %}`, "unpacks 1 values into 2 names"},
		{`{{ 1 % 0 }}`, "divides by zero"},
		{`{{ 1 < 'a' }}`, "no order"},
		{`{{ range(100001) }}`, "more than 100000 items"},
		{`{{ '{}'|from_json }}`, "the filter from_json"},
		{`{{ loop.index }}`, "loop is undefined"},
		{"\n\n{{ a ! b }}", "reading line 3"},
		{"{{ 'a }}", "not closed"},
		{"{{ }}", "expected a value"},
		{"{{ [1 2] }}", `expected ","`},
		{"{# a", "comment is not closed"},
		{"{% if a %}\n", "ends before {% endif %}"},
		{"{% endfor %}", "out of place"},
		{"{% break %}", "not directly in a loop"},
	}
	var jobs []job
	for _, c := range cases {
		jobs = append(jobs, job{c[0], awkward()})
	}
	for i, want := range askTransformers(t, jobs) {
		assert.NotEmpty(t, want.Error, cases[i][0])
		_, err := jobs[i].render()
		assert.ErrorContains(t, err, cases[i][1], cases[i][0])
	}
}

func TestWhatIsNotImplementedIsRefusedByName(t *testing.T) {
	for source, name := range map[string]string{
		`{% filter upper %}a{% endfilter %}`:                     `the tag "filter"`,
		`{% for a in [] recursive %}{% endfor %}`:                "a recursive loop",
		`{% for a in [1] %}{% break %}{% else %}b{% endfor %}`:   "an else and a break",
		`{% for a in [1] %}{{ loop.cycle(1) }}{% endfor %}`:      "loop, other than its attributes",
		`{% macro f() %}{{ kwargs }}{% endmacro %}`:              `"kwargs"`,
		`{{ 'a'|center(3) }}`:                                    "the filter center",
		`{{ 'a'.zfill(3) }}`:                                     "the method zfill",
		`{{ 'ab'.find('b', 1) }}`:                                "the method find with 2 arguments",
		`{{ '7'|int(base=8) }}`:                                  `int with the argument "base"`,
		`{{ 'a' is lower }}`:                                     "the test lower",
		`{{ '%s' % 1 }}`:                                         "formatting a string with %",
		`{{ '{:>3}'.format(1) }}`:                                "the format",
		`{{ {1: 2} }}`:                                           "a key of type int",
		`{{ 9223372036854775807 + 1 }}`:                          "more than 64 bits",
		`{{ '\N{DASH}' }}`:                                       `the escape \N`,
		`{{ strftime_now('%U') }}`:                               "the directive %U",
		`{{ options.keys() }}`:                                   "printing a value of type dict view",
		`{% set a = names|select %}{{ a|first }}{{ a|first }}`:   "twice",
		`{% for a in [1] if n.b %}{% set n.b = 0 %}{% endfor %}`: "which its filter reads",
	} {
		_, err := job{source, awkward()}.render()
		assert.ErrorContains(t, err, name, source)
		assert.ErrorContains(t, err, "is not supported", source)
	}
}

func TestStrftimeIsPythons(t *testing.T) {
	format := "Jan 2 "
	for directive := range layouts {
		format += directive + "|"
	}
	var want string
	oracle.Run(t, `import datetime`, oracle.Vars{"f": format}).Decode(`datetime.datetime(2031, 3, 4, 17, 8, 9).strftime(f)`, &want)
	assert.Equal(t, want, strftime(format, time.Date(2031, 3, 4, 17, 8, 9, 0, time.Local)))

	before := time.Now().Format(time.DateOnly)
	got, err := job{`{{ strftime_now('%Y-%m-%d') if strftime_now is defined }}`, awkward()}.render()
	require.NoError(t, err)
	assert.Contains(t, []string{before, time.Now().Format(time.DateOnly)}, got)
}

func TestBadInputIsNamed(t *testing.T) {
	hello := []json.RawMessage{user("Hello")}
	for want, in := range map[string]Input{
		"no messages":                          {},
		"message 1: unexpected end":            conversation(user("a"), []byte(`{"role":`)),
		`message 0: "[]" is not a JSON object`: conversation([]byte(`[]`)),
		"message 0: it is not UTF-8":           conversation([]byte("{\"content\": \"\xff\"}")),
		"does not fit in 64 bits":              conversation([]byte(`{"n": 99999999999999999999}`)),
		"nested more than 200 deep":            conversation([]byte(strings.Repeat(`{"a":`, 300) + "1" + strings.Repeat("}", 300))),
		"tool 0":                               {Messages: hello, Tools: []json.RawMessage{[]byte(`"f"`)}},
		`"tools" has a setting of its own`:     {Messages: hello, Vars: map[string]any{"tools": 1}},
		`variable "c"`:                         {Messages: hello, Vars: map[string]any{"c": make(chan int)}},
	} {
		_, err := job{"a", in}.render()
		assert.ErrorContains(t, err, want)
	}
}

func TestHalfASurrogatePairLosesNoOtherText(t *testing.T) {
	got, err := job{`{{ messages[0].content }}`, conversation([]byte(`{"content": "\ud83d\u00e9"}`))}.render()
	require.NoError(t, err)
	assert.Equal(t, "\ufffdé", got)
}

func TestATemplateIsSafeForConcurrentUse(t *testing.T) {
	template := parse(t, untagged(layoutsOfTurns["reasoning"]))
	var group sync.WaitGroup
	for _, word := range strings.Fields("one two three four") {
		group.Go(func() {
			for range 50 {
				text, spans, err := template.AssistantSpans(conversation(user("?"), assistant(word), user("!")), specialTokens)
				assert.NoError(t, err)
				assert.Equal(t, []string{word + "<|end|>"}, texts(text, spans))
			}
		})
	}
	group.Wait()
}
