package chat

import (
	"cmp"
	"math"
	"math/big"
	"slices"
	"strings"

	"github.com/ardanlabs/jinja"
)

var htmlEscaper = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", "'", "&#39;", `"`, "&#34;")

func (r *renderer) binary(operator string, a, b value) value {
	switch {
	case operator == "~":
		return r.concat(r.str(a), r.str(b))
	case operator == "+" && a.IsString() && b.IsString():
		return r.concat(a.AsString(), b.AsString())
	case operator == "**":
		refuse("the operator **")
	case isInteger(a) && isInteger(b) && operator != "/":
		return integerArithmetic(operator, r.integer(a), r.integer(b))
	case isNumber(a) && isNumber(b):
		return floatArithmetic(operator, r.float(a), r.float(b))
	case operator == "+" && r.plain(a).IsString() && r.plain(b).IsString():
		return r.markup(r.concat(r.escaped(a), r.escaped(b)).AsString())
	case operator == "+" && r.is(a, listKind, tupleKind) && r.kind(a) == r.kind(b):
		return r.sequence(r.kind(a), slices.Concat(r.items(a), r.items(b))...)
	case operator == "*" && isInteger(b) && r.is(a, stringKind, listKind, tupleKind):
		return r.repeat(a, max(r.integer(b), 0))
	case operator == "*" && isInteger(a) && r.is(b, stringKind, listKind, tupleKind):
		return r.repeat(b, max(r.integer(a), 0))
	case operator == "%" && r.plain(a).IsString():
		refuse("formatting a string with %%")
	}
	fail("the operator %s cannot take values of types %s and %s: check that the messages have the fields that the template reads",
		operator, r.kind(a), r.kind(b))
	return value{}
}

// escaped returns a string as it is when it is added to Markup.
func (r *renderer) escaped(v value) string {
	if v.IsString() {
		v = r.mapped(v.AsString(), htmlEscaper.Replace)
	}
	return r.string(v)
}

func (r *renderer) repeat(v value, count int) value {
	if v.IsList() {
		r.allocate(count, v.AsList().Len()*valueBytes)
		return r.sequence(r.kind(v), slices.Repeat(v.AsList().Items, count)...)
	}
	r.allocate(count, len(v.AsString()))
	b := builder{r: r}
	for i := 0; i < count && v.IsTruthy(); i++ {
		r.spend(1)
		b.add(v.AsString())
	}
	return b.value()
}

func integerArithmetic(operator string, a, b int) value {
	x, y := big.NewInt(int64(a)), big.NewInt(int64(b))
	switch operator {
	case "+":
		x.Add(x, y)
	case "-":
		x.Sub(x, y)
	case "*":
		x.Mul(x, y)
	default:
		if b == 0 {
			fail("it divides by zero")
		}
		x.Quo(x, y)
		// Python rounds the quotient down, and Go toward zero.
		remainder := a % b
		if remainder != 0 && (remainder < 0) != (b < 0) {
			x.Sub(x, big.NewInt(1))
			remainder += b
		}
		if operator == "%" {
			return newInt(remainder)
		}
	}
	if !x.IsInt64() {
		refuse("an integer of more than 64 bits")
	}
	return jinja.NewInt(x.Int64())
}

func floatArithmetic(operator string, a, b float64) value {
	switch operator {
	case "+":
		return jinja.NewFloat(a + b)
	case "-":
		return jinja.NewFloat(a - b)
	case "*":
		return jinja.NewFloat(a * b)
	case "/":
		if b == 0 {
			fail("it divides by zero")
		}
		return jinja.NewFloat(a / b)
	}
	refuse("the operator %s on floats", operator)
	return value{}
}

func (r *renderer) compare(operator string, a, b value) bool {
	switch operator {
	case "==":
		return r.equal(a, b, 0)
	case "!=":
		return !r.equal(a, b, 0)
	case "in":
		return r.contains(b, a)
	case "not in":
		return !r.contains(b, a)
	case "<":
		return r.order(a, b, 0) < 0
	case "<=":
		return r.order(a, b, 0) <= 0
	case ">":
		return r.order(a, b, 0) > 0
	}
	return r.order(a, b, 0) >= 0
}

func (r *renderer) equal(a, b value, depth int) bool {
	r.descend(depth)
	a, b = r.plain(a), r.plain(b)
	if isNumber(a) && isNumber(b) {
		return r.order(a, b, depth) == 0
	}
	if r.kind(a) != r.kind(b) {
		return false
	}
	same := func(x, y value) bool { return r.equal(x, y, depth+1) }
	switch r.kind(a) {
	case undefinedKind, noneKind:
		return true
	case stringKind:
		r.spend(min(len(a.AsString()), len(b.AsString())) / (16 * bytesPerStep))
		return a.AsString() == b.AsString()
	case listKind, tupleKind, rangeKind:
		return slices.EqualFunc(a.AsList().Items, b.AsList().Items, same)
	case dictKind:
		x, y := a.AsDict(), b.AsDict()
		return x == y || x.Len() == y.Len() && !slices.ContainsFunc(x.Keys, func(key string) bool {
			r.read(key)
			return !y.Has(key) || !same(x.Data[key], y.Data[key])
		})
	}
	refuse("comparing values of type %s", r.kind(a))
	return false
}

func (r *renderer) order(a, b value, depth int) int {
	r.descend(depth)
	a, b = r.plain(a), r.plain(b)
	switch {
	case isInteger(a) && isInteger(b):
		return cmp.Compare(r.integer(a), r.integer(b))
	case isNumber(a) && isNumber(b):
		return r.exact(a).Cmp(r.exact(b))
	case a.IsString() && b.IsString():
		r.read(a.AsString())
		return strings.Compare(a.AsString(), b.AsString())
	case r.is(a, listKind, tupleKind) && r.kind(a) == r.kind(b):
		return slices.CompareFunc(a.AsList().Items, b.AsList().Items, func(x, y value) int {
			if r.equal(x, y, depth+1) {
				return 0
			}
			return r.order(x, y, depth+1)
		})
	}
	fail("values of types %s and %s have no order", r.kind(a), r.kind(b))
	return 0
}

// exact returns a number without the rounding that an int suffers as a float64.
func (r *renderer) exact(v value) *big.Float {
	if isInteger(v) {
		return new(big.Float).SetInt64(int64(r.integer(v)))
	}
	if math.IsNaN(v.AsFloat()) {
		refuse("comparing NaN")
	}
	return big.NewFloat(v.AsFloat())
}

func (r *renderer) contains(container, item value) bool {
	switch container = r.plain(container); {
	case container.IsString():
		r.read(container.AsString())
		return strings.Contains(container.AsString(), r.string(item))
	case container.IsDict():
		_, found := r.lookUp(container, r.hashable(item))
		return found
	}
	return slices.ContainsFunc(r.items(container), func(v value) bool { return r.equal(v, item, 0) })
}

func (r *renderer) hashable(key value) value {
	if r.is(key, listKind, dictKind) {
		fail("a value of type %s cannot be a key", r.kind(key))
	}
	return key
}
