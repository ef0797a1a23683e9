package sym_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gallop-ml/gallop/internal/sym"
	"github.com/gallop-ml/gallop/internal/testing/oracle"
)

const describe = `
	import builtins, math, operator
	def describe(f):
		try:
			x = f()
		except (ZeroDivisionError, TypeError):
			return "error"
		return f"{type(x).__name__} {x + 0.0:.9g}"`

func described(x any, err error) string {
	switch x := x.(type) {
	case int:
		return fmt.Sprintf("int %.9g", float64(x))
	case float64:
		return fmt.Sprintf("float %.9g", x+0)
	case bool:
		return map[bool]string{false: "bool 0", true: "bool 1"}[x]
	}
	return map[bool]string{true: "error"}[err != nil]
}

func TestArithmeticIsPythons(t *testing.T) {
	py := oracle.Run(t, describe, nil)
	numbers := []any{7, -7, 2, -3, 0, 2.5, -0.75}
	for arity, names := range map[int]string{
		1: "pos neg abs sym_not sym_int sym_float trunc floor ceil round",
		2: "add sub mul truediv floordiv mod sym_max sym_min eq ne lt le gt ge and_ or_ xor",
	} {
		for name := range strings.FieldsSeq(names) {
			f, known := sym.Find(name)
			require.True(t, known, name)
			var cases [][]any
			var got, want []string
			for _, a := range numbers {
				for _, b := range numbers {
					cases = append(cases, []any{a, b}[:arity])
					got = append(got, described(f.Call(cases[len(cases)-1]...)))
				}
			}
			py.Run("f = next(getattr(m, name) for m in (operator, math, builtins, torch) if hasattr(m, name))", oracle.Vars{"name": name, "cases": cases})
			py.Decode("[describe(lambda: f(*case)) for case in cases]", &want)
			assert.Equal(t, want, got, name)
		}
	}
}

func TestFormulas(t *testing.T) {
	py := oracle.Run(t, describe, nil)
	py.Run(`L = {"x": torch.ones(7, 3), "d": {"a": [torch.ones(2)]}, "n": 0}`, nil)
	variables := map[string]any{"x[0]": 7, "x[1]": 3, "d.a.0[0]": 2, "n": 0, "s0": 5}
	for _, text := range []string{
		"2 * L['x'].size()[0] // 4 - -L['x'].size()[1] % 2",
		"2 <= L['x'].size()[0] <= 6",
		"L['n'] != 0 and (1 // L['n']) == 1",
		"not (L['n'] == 0) or max(1, L['d']['a'][0].size()[0], -4) == 2",
		"math.floor(L['x'].size()[0] / 2) + torch.sym_float(L['n'])",
		"1 % L['n']",
	} {
		f, err := sym.Parse(text)
		require.NoError(t, err, text)
		var want string
		py.Decode("describe(lambda: "+text+")", &want)
		assert.Equal(t, want, described(f.Evaluate(variables)), text)
	}
	size, err := sym.Parse("Add(Mul(Integer(2), Symbol('s0', positive=True, integer=True)), Integer(-1))")
	require.NoError(t, err)
	assert.Equal(t, "(2*s0) + -1 is int 9", size.String()+" is "+described(size.Evaluate(variables)))
	_, err = size.Evaluate(nil)
	assert.ErrorIs(t, err, sym.ErrUnbound)
	for _, text := range []string{"3 * L['n']**2", "__import__('os').system('true')", "1 if L['n'] else 2", "", "'text'", strings.Repeat("(", 1e6)} {
		_, err := sym.Parse(text)
		assert.Error(t, err, "%.40s", text)
	}
}
