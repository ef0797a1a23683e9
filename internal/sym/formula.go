package sym

import (
	"cmp"
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"regexp"
	"strconv"
	"strings"
)

// A Formula is a size or a condition in terms of variables. It is data: all that it can do is arithmetic.
type Formula struct {
	text     string
	constant any
	variable string
	function Function
	lazy     token.Token // && or ||, whose second operand may be undefined if the first decides
	operands []*Formula
}

// ErrUnbound is what Evaluate returns for a variable that has no value.
var ErrUnbound = errors.New("a variable has no value")

const longestFormula = 1 << 14

// An archive has formulas in two notations. Sizes are as SymPy prints them, Mul(Integer(2), Symbol('s0')), and
// conditions are Python, L['x'].size()[0] % 2 == 0. With these changes both are Go, which has a parser.
var (
	symbol = regexp.MustCompile(`Symbol\('(\w+)'[^)]*\)`)
	asGo   = strings.NewReplacer("//", "&^", " and ", " && ", " or ", " || ", "not (", "!(", "'", `"`, "**", "¬")
)

// Parse reads either notation. The variable for L['x']['y'].size()[0] is named x.y[0].
func Parse(text string) (*Formula, error) {
	if len(text) > longestFormula {
		return nil, fmt.Errorf("a formula has %d bytes, and the limit is %d", len(text), longestFormula)
	}
	// Python's ** binds more tightly than any operator of Go's, so it is refused rather than misread.
	tree, err := parser.ParseExpr(asGo.Replace(symbol.ReplaceAllString(text, "$1")))
	if err != nil {
		return nil, errUnknown
	}
	return convert(tree)
}

var errUnknown = errors.New("a formula is more than plain arithmetic")

var operators = map[token.Token]string{
	token.ADD: "add", token.SUB: "sub", token.MUL: "mul", token.QUO: "truediv", token.AND_NOT: "floordiv", token.REM: "mod",
	token.EQL: "eq", token.NEQ: "ne", token.LSS: "lt", token.LEQ: "le", token.GTR: "gt", token.GEQ: "ge",
}

var callables = map[string]string{
	"Integer": "pos", "Add": "add", "Mul": "mul", "Pow": "pow", "PowByNatural": "pow", "FloorDiv": "floordiv",
	"Mod": "mod", "PythonMod": "mod", "Max": "sym_max", "Min": "sym_min",
	"max": "sym_max", "min": "sym_min", "int": "sym_int", "float": "sym_float",
}

var signs = map[string]string{"add": " + ", "sub": " - ", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%",
	"eq": " == ", "ne": " != ", "lt": " < ", "le": " <= ", "gt": " > ", "ge": " >= "}

func convert(tree ast.Expr) (*Formula, error) {
	switch e := tree.(type) {
	case *ast.ParenExpr:
		return convert(e.X)
	case *ast.BasicLit:
		if n, err := strconv.Atoi(e.Value); err == nil {
			return &Formula{text: e.Value, constant: n}, nil
		}
		x, err := strconv.ParseFloat(e.Value, 64)
		return &Formula{text: e.Value, constant: x}, err
	case *ast.Ident:
		if e.Name == "True" || e.Name == "False" {
			return &Formula{text: e.Name, constant: e.Name == "True"}, nil
		}
		return &Formula{text: e.Name, variable: e.Name}, nil
	case *ast.IndexExpr, *ast.SelectorExpr:
		name, err := variableAt(e)
		return &Formula{text: name, variable: name}, err
	case *ast.UnaryExpr:
		return apply(map[token.Token]string{token.SUB: "neg", token.NOT: "sym_not"}[e.Op], e.X)
	case *ast.BinaryExpr:
		return convertBinary(e)
	case *ast.CallExpr:
		switch f := e.Fun.(type) {
		case *ast.Ident:
			return apply(cmp.Or(callables[f.Name], f.Name), e.Args...)
		case *ast.SelectorExpr: // math.floor, torch.sym_max
			return apply(f.Sel.Name, e.Args...)
		}
	}
	return nil, errUnknown
}

func convertBinary(e *ast.BinaryExpr) (*Formula, error) {
	if e.Op == token.LAND || e.Op == token.LOR {
		f, err := apply("and_", e.X, e.Y)
		if err == nil {
			f.lazy = e.Op
			f.text = f.operands[0].nested() + map[token.Token]string{token.LAND: " and ", token.LOR: " or "}[e.Op] + f.operands[1].nested()
		}
		return f, err
	}
	// Python reads a <= b <= c as two comparisons.
	comparison := token.EQL.Precedence()
	if left, ok := e.X.(*ast.BinaryExpr); ok && e.Op.Precedence() == comparison && left.Op.Precedence() == comparison {
		return convert(&ast.BinaryExpr{X: left, Op: token.LAND, Y: &ast.BinaryExpr{X: left.Y, Op: e.Op, Y: e.Y}})
	}
	return apply(operators[e.Op], e.X, e.Y)
}

// apply folds further arguments in, as in Add(a, b, c).
func apply(name string, arguments ...ast.Expr) (*Formula, error) {
	function, known := functions[name]
	if !known || len(arguments) < function.arity || len(arguments) > function.arity && function.arity != 2 {
		return nil, errUnknown
	}
	f := &Formula{function: function}
	var texts []string
	for _, argument := range arguments {
		operand, err := convert(argument)
		if err != nil {
			return nil, err
		}
		f.operands = append(f.operands, operand)
		texts = append(texts, operand.nested())
	}
	switch {
	case name == "pos":
		return f.operands[0], nil
	case name == "neg":
		f.text = "-" + texts[0]
	case signs[name] != "":
		f.text = strings.Join(texts, signs[name])
	default:
		f.text = strings.TrimPrefix(name, "sym_") + "(" + strings.Join(texts, ", ") + ")"
	}
	return f, nil
}

func (f *Formula) nested() string {
	if len(f.operands) < 2 {
		return f.text
	}
	return "(" + f.text + ")"
}

// variableAt names a place in the inputs, or a size or a stride of the tensor there.
func variableAt(tree ast.Expr) (string, error) {
	switch e := tree.(type) {
	case *ast.Ident:
		if e.Name == "L" {
			return "", nil
		}
	case *ast.SelectorExpr:
		above, err := variableAt(e.X)
		return above + "." + e.Sel.Name, err
	case *ast.IndexExpr:
		key, ok := e.Index.(*ast.BasicLit)
		if !ok {
			break
		}
		if call, ok := e.X.(*ast.CallExpr); ok {
			method, err := variableAt(call.Fun)
			return strings.TrimSuffix(method, ".size") + "[" + key.Value + "]", err
		}
		above, err := variableAt(e.X)
		return strings.TrimPrefix(above+"."+strings.Trim(key.Value, `"`), "."), err
	}
	return "", errUnknown
}

func (f *Formula) String() string { return f.text }

// Variable returns the name of the variable that f is, or "" if it is anything else.
func (f *Formula) Variable() string { return f.variable }

// Variables lists those that f uses, each once for each use.
func (f *Formula) Variables() (names []string) {
	if f.variable != "" {
		return []string{f.variable}
	}
	for _, operand := range f.operands {
		names = append(names, operand.Variables()...)
	}
	return names
}

// Evaluate returns f's value.
func (f *Formula) Evaluate(variables map[string]any) (any, error) {
	if f.constant != nil {
		return f.constant, nil
	}
	if f.operands == nil {
		if value, bound := variables[f.variable]; bound {
			return value, nil
		}
		return nil, ErrUnbound
	}
	var values []any
	for i, operand := range f.operands {
		value, err := operand.Evaluate(variables)
		if err != nil {
			return nil, err
		}
		if f.lazy != token.ILLEGAL && (i == 1 || Truth(value) == (f.lazy == token.LOR)) {
			return value, nil
		}
		values = append(values, value)
	}
	for len(values) > f.function.arity {
		folded, err := f.function.Call(values[:2]...)
		if err != nil {
			return nil, err
		}
		values = append([]any{folded}, values[2:]...)
	}
	return f.function.Call(values...)
}
