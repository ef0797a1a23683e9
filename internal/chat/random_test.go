package chat

import (
	"flag"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

var randomTemplates = flag.Int("templates", 500, "how many random templates of each sort to compare with transformers")

// grammar makes random templates. A capital letter after $ is a rule, whose first choice is the simplest.
// The variable x is undefined. It keeps Jinja from working out a slice of constants, where it forgives errors.
var grammar = map[string][]string{
	"V": {"1", "0", "2", "-3", "1.5", "true", "none", "x", "''", "'a'", "' a,B '", "'é<'", "'role'", "names", "options", "messages[0]",
		"messages[0].content", "[]", "[2, 1]", "(1, 'a')", "{'a': 1}", "range(3)", "messages"},
	"E": {"$V", "$V", "$V", "($E)", "$E $O $E", "$E $O $E", "not $E", "-$V", "$E|$F", "$E|$F", "$E|$F|list", "$E is $T", "$E is not $T", "($E).$M", "($E)[$E]",
		"(x or ($E))[$V:$V]", "(x or ($E))[::$V]", "$E if $E else $E", "($E if $E)", "[$E, $E]", "{'k': $E}"},
	"O": strings.Split("+ - * / // % ~ ~ == != < >= in and or", " "),
	"F": {"length", "trim", "trim($V)", "tojson", "tojson(indent=1)", "string", "safe", "list", "first", "last", "int", "float", "upper", "title", "capitalize",
		"default($V)", "default($V, $V)", "join", "join($V)", "sort", "dictsort", "items", "reverse", "unique", "min", "max", "indent", "replace($V, $V)",
		"select", "reject('eq', $V)", "selectattr($V)", "map('string')", "map(attribute=$V)"},
	"T": {"defined", "none", "string", "number", "mapping", "iterable", "sequence", "callable", "odd", "false", "eq($V)", "in($V)"},
	"M": {"role", "a", "get($V)", "get($V, $V)", "items()", "keys()", "strip()", "lstrip($V)", "split()", "split($V)", "startswith($V)", "find($V)", "join($V)", "count($V)"},

	"N": {"a", "b", "bos_token"},
	"S": {"[{{ $N }}]", "[{{ $N }}]", "$S$S", "$S$S$S", "{% set $N = $N ~ 'x' %}", "{% set $N = 'y' %}", "{% set $N %}$S{% endset %}",
		"{% if $N %}$S{% endif %}", "{% if $N %}$S{% else %}$S{% endif %}", "{% for $N in 'pq' %}$S$J$S{% endfor %}", "{% for i in 'pq' if $N %}$S{% else %}$S{% endfor %}",
		"{% macro f($N=1) %}$S{% endmacro %}$S{{ f() }}", "{% generation %}$S{% endgeneration %}"},
	"J": {"", "{{ loop.index }}", "{% if loop.first %}{% continue %}{% endif %}", "{% if $N %}{% break %}{% endif %}"},

	"D": {"", " ", "\n", " \n ", "\n\n", "\t", "\r\n", "w", " w ", "\u00a0", "\n\u2003"},
	"C": {"", "", "-", "+"},
	"W": {"$D", "$W$W", "$W$W$W", "$D{{$C 1 }}$D", "$D{{ 1 -}}$D", "$D{#$C c $C#}$D", "$D{%$C if 1 $C%}$W{%$C endif $C%}$D", "$D{%$C raw %}$D{%$C endraw $C%}$D"},
}

var rule = regexp.MustCompile(`\$[A-Z]`)

func expand(random *rand.Rand, text string, depth int) string {
	return rule.ReplaceAllStringFunc(text, func(name string) string {
		choices := grammar[name[1:]]
		if depth <= 0 && strings.ContainsAny(name, "ESW") {
			choices = choices[:1]
		}
		return expand(random, choices[random.IntN(len(choices))], depth-1)
	})
}

func TestRandomTemplatesRenderAsInTransformersOrFail(t *testing.T) {
	for name, start := range map[string]string{"expressions": "{{ $E }}", "scopes": "$S$S$S", "whitespace": "$W$W"} {
		t.Run(name, func(t *testing.T) {
			random := rand.New(rand.NewPCG(1, 2))
			jobs := make([]job, *randomTemplates)
			for i := range jobs {
				jobs[i] = job{expand(random, start, 2+i%2), awkward()}
			}
			equal, refused := 0, 0
			for i, want := range askTransformers(t, jobs) {
				got, err := jobs[i].render()
				switch {
				case want.Error != "":
					assert.Error(t, err, "%q fails in Python with %s", jobs[i].Source, want.Error)
				case err != nil:
					assert.ErrorContains(t, err, "is not supported", "%q gives %q in Python", jobs[i].Source, want.Text)
					refused++
				case assert.Equal(t, want.Text, got, "%q", jobs[i].Source):
					equal++
				}
			}
			t.Logf("%d are equal, %d are refused, and the rest fail in both", equal, refused)
			assert.Greater(t, equal, 5*refused)
		})
	}
}
