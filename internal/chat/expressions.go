package chat

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// This file is Jinja's grammar of expressions, from the loosest operator to the tightest. Each rule
// returns code that is a call, an atom or bracketed, so the library's own precedence never matters.

var constants = map[string]string{"true": "true", "True": "true", "false": "false", "False": "false", "none": "none", "None": "none"}

// loopAttributes are those that the library's loop variable has.
var loopAttributes = []string{"index", "index0", "revindex", "revindex0", "first", "last", "length", "previtem", "nextitem"}

var literalEscaper = strings.NewReplacer(`\`, `\\`, `'`, `\'`)

func quote(s string) string { return "'" + literalEscaper.Replace(s) + "'" }

func call(function string, args ...string) string {
	return function + "(" + strings.Join(args, ", ") + ")"
}

func (w *rewriter) peek() token { return w.ahead(0) }

func (w *rewriter) ahead(n int) token { return w.tokens[min(w.at+n, len(w.tokens)-1)] }

func (w *rewriter) next() token {
	t := w.peek()
	w.at++
	return t
}

func (t token) is(text string) bool {
	return t.text == text && (t.kind == nameToken || t.kind == symbolToken)
}

func (w *rewriter) sees(text string) bool { return w.peek().is(text) }

func (w *rewriter) accept(text string) bool {
	found := w.sees(text)
	if found {
		w.at++
	}
	return found
}

func (w *rewriter) expect(text string) {
	if !w.accept(text) {
		fail("expected %q and found %.40q", text, w.peek().text)
	}
}

func (w *rewriter) name() string {
	if w.peek().kind != nameToken {
		fail("expected a name and found %.40q", w.peek().text)
	}
	return w.next().text
}

// list reads items that commas separate, and the closer.
func (w *rewriter) list(closer string, item func()) {
	for !w.accept(closer) {
		item()
		if !w.sees(closer) {
			w.expect(",")
		}
	}
}

func (w *rewriter) tuple(rule func() string) string {
	items := []string{rule()}
	if !w.sees(",") {
		return items[0]
	}
	for w.accept(",") && !slices.ContainsFunc([]string{")", "}}", "%}"}, w.sees) {
		items = append(items, rule())
	}
	return call("tuple", items...)
}

func (w *rewriter) expression() string {
	defer w.nest()()
	code := w.or()
	for w.accept("if") {
		condition := w.or()
		otherwise := "undefined"
		if w.accept("else") {
			otherwise = w.expression()
		}
		code = fmt.Sprintf("(%s if %s else %s)", code, condition, otherwise)
	}
	return code
}

func (w *rewriter) or() string { return w.logical("or", w.and) }

func (w *rewriter) and() string { return w.logical("and", w.not) }

func (w *rewriter) logical(operator string, operand func() string) string {
	operands := []string{operand()}
	for w.accept(operator) {
		operands = append(operands, operand())
	}
	if len(operands) == 1 {
		return operands[0]
	}
	return "(" + strings.Join(operands, " "+operator+" ") + ")"
}

func (w *rewriter) not() string {
	if !w.accept("not") {
		return w.comparison()
	}
	defer w.nest()()
	return "(not " + w.not() + ")"
}

// comparison reads a chain such as a < b < c, which evaluates b once.
func (w *rewriter) comparison() string {
	left := w.sum()
	var links []string
	for {
		var operator string
		switch {
		case slices.ContainsFunc([]string{"==", "!=", "<", "<=", ">", ">=", "in"}, w.sees):
			operator = w.next().text
		case w.sees("not") && w.ahead(1).is("in"):
			operator = "not in"
			w.at += 2
		case links == nil:
			return left
		default:
			return "(" + strings.Join(links, " and ") + ")"
		}
		links = append(links, call("compare", quote(operator), left, w.sum()))
		left = "compared()"
	}
}

func (w *rewriter) sum() string { return w.binary(w.concatenation, "+", "-") }

func (w *rewriter) concatenation() string { return w.binary(w.product, "~") }

func (w *rewriter) product() string { return w.binary(w.filtered, "*", "/", "//", "%", "**") }

func (w *rewriter) binary(operand func() string, operators ...string) string {
	code := operand()
	for slices.ContainsFunc(operators, w.sees) {
		code = call("binary", quote(w.next().text), code, operand())
	}
	return code
}

func (w *rewriter) filtered() string {
	code := w.filters(w.unary())
	for w.accept("is") {
		code = w.filters(w.test(code))
	}
	return code
}

func (w *rewriter) filters(code string) string {
	for w.accept("|") {
		name := w.name()
		keywords, args := "none", []string(nil)
		if w.accept("(") {
			keywords, args = w.arguments()
		}
		code = call("filter", append([]string{quote(name), keywords, code}, args...)...)
	}
	return code
}

func (w *rewriter) test(code string) string {
	negated := w.accept("not")
	name := w.name()
	keywords, args := "none", []string(nil)
	switch {
	case w.accept("("):
		keywords, args = w.arguments()
	case w.sees("[") || w.sees("{"),
		w.peek().kind != symbolToken && !slices.ContainsFunc([]string{"else", "or", "and"}, w.sees):
		args = []string{w.postfix(w.primary())}
	}
	code = call("test", append([]string{quote(name), keywords, code}, args...)...)
	if negated {
		return "(not " + code + ")"
	}
	return code
}

// arguments reads the rest of a call. The keywords go in a dict, since the library loses their order.
func (w *rewriter) arguments() (keywords string, positional []string) {
	var pairs []string
	spread := ""
	w.list(")", func() {
		switch {
		case w.sees("*") || spread != "":
			refuse("passing arguments with *, or after **,")
		case w.accept("**"):
			spread = w.expression()
		case w.ahead(1).is("="):
			pairs = append(pairs, quote(w.name()))
			w.expect("=")
			pairs = append(pairs, w.expression())
		case pairs != nil:
			fail("an argument without a name follows one with a name")
		default:
			positional = append(positional, w.expression())
		}
	})
	if spread != "" {
		return call("spread", append([]string{spread}, pairs...)...), positional
	}
	if pairs == nil {
		return "none", positional
	}
	return call("mapping", pairs...), positional
}

func (w *rewriter) unary() string {
	if !w.sees("-") && !w.sees("+") {
		return w.postfix(w.primary())
	}
	defer w.nest()()
	return call("binary", "'*'", w.next().text+"1", call("number", w.unary()))
}

func (w *rewriter) postfix(code string) string {
	for {
		switch {
		case w.accept("."):
			if w.peek().kind == numberToken {
				code = call("subscript", code, w.index())
				continue
			}
			code = call("attribute", code, quote(w.name()))
		case w.accept("["):
			code = w.subscript(code)
			w.expect("]")
		case w.accept("("):
			keywords, args := w.arguments()
			code = call("invoke", append([]string{code, keywords}, args...)...)
		default:
			return code
		}
	}
}

// index reads the 0 of messages.0.
func (w *rewriter) index() string {
	digits := w.next().text
	if _, err := strconv.Atoi(digits); err != nil {
		refuse("the index .%s", digits)
	}
	return digits
}

func (w *rewriter) subscript(code string) string {
	bounds := []string{"none", "none", "none"}
	if !w.sees(":") {
		bounds[0] = w.expression()
	}
	if !w.sees(":") {
		return call("subscript", code, bounds[0])
	}
	for i := 1; i < len(bounds) && w.accept(":"); i++ {
		if !w.sees(":") && !w.sees("]") {
			bounds[i] = w.expression()
		}
	}
	return call("slice", append([]string{code}, bounds...)...)
}

func (w *rewriter) primary() string {
	var items []string
	switch t := w.next(); {
	case t.kind == nameToken:
		return w.variable(t.text)
	case t.kind == numberToken:
		return numberLiteral(strings.ReplaceAll(t.text, "_", ""))
	case t.kind == stringToken:
		items = append(items, t.text)
		for w.peek().kind == stringToken {
			items = append(items, w.next().text)
		}
		return quote(strings.Join(items, ""))
	case t.is("("):
		if w.accept(")") {
			return "tuple()"
		}
		code := w.tuple(w.expression)
		w.expect(")")
		return code
	case t.is("["):
		w.list("]", func() { items = append(items, w.expression()) })
		return call("list", items...)
	case t.is("{"):
		w.list("}", func() {
			items = append(items, w.expression())
			w.expect(":")
			items = append(items, w.expression())
		})
		return call("mapping", items...)
	default:
		fail("expected a value and found %.40q", t.text)
		return ""
	}
}

func (w *rewriter) variable(name string) string {
	if constant, found := constants[name]; found {
		return constant
	}
	if alias, found := w.aliases[name]; found {
		return alias
	}
	if name != "loop" {
		return w.scope.load(name)
	}
	if !w.accept(".") || !slices.ContainsFunc(loopAttributes, w.sees) {
		refuse("loop, other than its attributes %s,", strings.Join(loopAttributes, ", "))
	}
	return "defined(loop)." + w.name()
}

func numberLiteral(digits string) string {
	if !strings.ContainsAny(digits, ".eE") {
		return strconv.FormatInt(parseInteger(digits), 10)
	}
	number, err := strconv.ParseFloat(digits, 64)
	if err != nil {
		refuse("the number %s", digits)
	}
	// The library reads an exponent only after a fraction.
	return strconv.FormatFloat(number, 'e', 17, 64)
}
