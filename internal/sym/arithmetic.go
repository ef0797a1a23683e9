// Package sym does the arithmetic on sizes that an exported graph describes, by Python's rules. A number is
// an int, a float64 or a bool.
package sym

import (
	"errors"
	"fmt"
	"math"
)

// A Function is one of Python's operators on numbers.
type Function struct {
	arity int
	apply func(x []any) (any, error)
}

// Find returns a function by its name in Python's operator, math or torch module.
func Find(name string) (Function, bool) {
	f, ok := functions[name]
	return f, ok
}

// Call applies f.
func (f Function) Call(arguments ...any) (any, error) {
	if len(arguments) != f.arity {
		return nil, fmt.Errorf("got %d operands, and takes %d", len(arguments), f.arity)
	}
	for _, x := range arguments {
		switch x.(type) {
		case int, float64, bool:
		default:
			return nil, fmt.Errorf("an operand is a %T, and not a number", x)
		}
	}
	return f.apply(arguments)
}

// Truth is Python's bool(x).
func Truth(x any) bool { return asFloat(x) != 0 }

func asInt(x any) (n int, ok bool) {
	if x == true {
		return 1, true
	}
	n, ok = x.(int)
	return n, ok || x == false
}

func asFloat(x any) float64 {
	if n, ok := asInt(x); ok {
		return float64(n)
	}
	f, _ := x.(float64)
	return f
}

var errDivision = errors.New("division by zero")

// mixed is for an operator that takes both as floats if either is one.
func mixed[I, F any](ints func(a, b int) I, floats func(a, b float64) F) Function {
	return Function{2, func(x []any) (any, error) {
		a, aWhole := asInt(x[0])
		b, bWhole := asInt(x[1])
		if aWhole && bWhole {
			return ints(a, b), nil
		}
		return floats(asFloat(x[0]), asFloat(x[1])), nil
	}}
}

func dividing(f Function) Function {
	return Function{2, func(x []any) (any, error) {
		if !Truth(x[1]) {
			return nil, errDivision
		}
		return f.apply(x)
	}}
}

// bitwise keeps two bools a bool, as & and | do.
func bitwise(f func(a, b int) int) Function {
	return Function{2, func(x []any) (any, error) {
		a, aWhole := asInt(x[0])
		b, bWhole := asInt(x[1])
		_, aBool := x[0].(bool)
		_, bBool := x[1].(bool)
		switch {
		case !aWhole || !bWhole:
			return nil, errors.New("a float has no bits to combine")
		case aBool && bBool:
			return f(a, b) != 0, nil
		}
		return f(a, b), nil
	}}
}

func unary[I, F any](ints func(int) I, floats func(float64) F) Function {
	return Function{1, func(x []any) (any, error) {
		if n, whole := asInt(x[0]); whole {
			return ints(n), nil
		}
		return floats(asFloat(x[0])), nil
	}}
}

func rounding(round func(float64) float64) Function {
	return unary(same[int], func(x float64) int { return int(round(x)) })
}

func ofFloat(f func(float64) float64) Function {
	return unary(func(n int) float64 { return f(float64(n)) }, f)
}

type number interface{ int | float64 }

func same[T number](a T) T             { return a }
func negate[T number](a T) T           { return -a }
func magnitude[T number](a T) T        { return max(a, -a) }
func isZero[T number](a T) bool        { return a == 0 }
func add[T number](a, b T) T           { return a + b }
func subtract[T number](a, b T) T      { return a - b }
func multiply[T number](a, b T) T      { return a * b }
func divide[T number](a, b T) float64  { return float64(a) / float64(b) }
func larger[T number](a, b T) T        { return max(a, b) }
func smaller[T number](a, b T) T       { return min(a, b) }
func equal[T number](a, b T) bool      { return a == b }
func unequal[T number](a, b T) bool    { return a != b }
func less[T number](a, b T) bool       { return a < b }
func atMost[T number](a, b T) bool     { return a <= b }
func greater[T number](a, b T) bool    { return a > b }
func atLeast[T number](a, b T) bool    { return a >= b }
func modulo(a, b int) int              { return towardsSignOf(b, a%b) }
func floatModulo(a, b float64) float64 { return towardsSignOf(b, math.Mod(a, b)) }

// towardsSignOf turns Go's remainder, which has the sign of the dividend, into Python's.
func towardsSignOf[T number](divisor, remainder T) T {
	if remainder != 0 && (remainder < 0) != (divisor < 0) {
		return remainder + divisor
	}
	return remainder
}

func power(base, exponent int) any {
	if exponent < 0 {
		return math.Pow(float64(base), float64(exponent))
	}
	result := 1
	for ; exponent > 0; exponent /= 2 {
		if exponent%2 == 1 {
			result *= base
		}
		base *= base
	}
	return result
}

func choose(x []any) (any, error) {
	if Truth(x[0]) {
		return x[1], nil
	}
	return x[2], nil
}

var functions = map[string]Function{
	"add":      mixed(add[int], add[float64]),
	"sub":      mixed(subtract[int], subtract[float64]),
	"mul":      mixed(multiply[int], multiply[float64]),
	"truediv":  dividing(mixed(divide[int], divide[float64])),
	"floordiv": dividing(mixed(func(a, b int) int { return (a - modulo(a, b)) / b }, func(a, b float64) float64 { return math.Round((a - floatModulo(a, b)) / b) })),
	"mod":      dividing(mixed(modulo, floatModulo)),
	"pow":      mixed(power, math.Pow),
	"sym_max":  mixed(larger[int], larger[float64]),
	"sym_min":  mixed(smaller[int], smaller[float64]),

	"eq": mixed(equal[int], equal[float64]),
	"ne": mixed(unequal[int], unequal[float64]),
	"lt": mixed(less[int], less[float64]),
	"le": mixed(atMost[int], atMost[float64]),
	"gt": mixed(greater[int], greater[float64]),
	"ge": mixed(atLeast[int], atLeast[float64]),

	"and_":   bitwise(func(a, b int) int { return a & b }),
	"or_":    bitwise(func(a, b int) int { return a | b }),
	"xor":    bitwise(func(a, b int) int { return a ^ b }),
	"lshift": bitwise(func(a, b int) int { return a << uint(b) }),
	"rshift": bitwise(func(a, b int) int { return a >> uint(b) }),

	"pos":       unary(same[int], same[float64]),
	"neg":       unary(negate[int], negate[float64]),
	"abs":       unary(magnitude[int], magnitude[float64]),
	"sym_not":   unary(isZero[int], isZero[float64]),
	"sym_int":   rounding(math.Trunc),
	"trunc":     rounding(math.Trunc),
	"floor":     rounding(math.Floor),
	"ceil":      rounding(math.Ceil),
	"round":     rounding(math.RoundToEven),
	"sym_float": ofFloat(same[float64]),
	"sym_sqrt":  ofFloat(math.Sqrt),
	"sym_ite":   {3, choose},
}
