package chat

// typeTests are Jinja's tests of a value's type, with the kinds that pass.
var typeTests = map[string][]kind{
	"undefined": {undefinedKind},
	"none":      {noneKind},
	"boolean":   {boolKind},
	"integer":   {intKind},
	"float":     {floatKind},
	"number":    {boolKind, intKind, floatKind},
	"string":    {stringKind, markupKind},
	"mapping":   {dictKind},
	"callable":  {undefinedKind, functionKind},
	"sequence":  {undefinedKind, stringKind, markupKind, listKind, tupleKind, rangeKind, dictKind},
	"iterable":  {undefinedKind, stringKind, markupKind, listKind, tupleKind, rangeKind, dictKind, viewKind, generatorKind},
}

// comparisonTests are the tests that are other names for operators.
var comparisonTests = map[string]string{
	"in": "in",
	"==": "==", "eq": "==", "equalto": "==",
	"!=": "!=", "ne": "!=",
	"<": "<", "lt": "<", "lessthan": "<",
	">": ">", "gt": ">", "greaterthan": ">",
	"<=": "<=", "le": "<=",
	">=": ">=", "ge": ">=",
}

// test is "v is callee".
func (r *renderer) test(v value, a arguments) bool {
	if kinds, found := typeTests[a.callee]; found {
		a.bind(0)
		return r.is(v, kinds...)
	}
	if operator, found := comparisonTests[a.callee]; found {
		return r.compare(operator, v, a.bind(1, "other")[0])
	}
	switch a.callee {
	case "defined":
		a.bind(0)
		return !v.IsUndefined()
	case "true", "false":
		a.bind(0)
		return v.IsBool() && v.AsBool() == (a.callee == "true")
	case "odd", "even":
		a.bind(0)
		return r.binary("%", v, newInt(2)).IsTruthy() == (a.callee == "odd")
	case "divisibleby":
		return !r.binary("%", v, a.bind(1, "num")[0]).IsTruthy()
	case "sameas":
		other := a.bind(1, "other")[0]
		if !r.is(other, noneKind, boolKind) {
			refuse("sameas with a value of type %s", r.kind(other))
		}
		return v.Equals(other)
	}
	refuse("the test %s", a.callee)
	return false
}
