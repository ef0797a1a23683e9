package chat

import "slices"

// arguments are what a template passes to a function, filter or test.
type arguments struct {
	callee     string
	positional []value
	keywords   value // a dict, or None
}

// function makes a value that a template can call.
func function(name string, f func(arguments) value) value {
	return object(functionKind, func(args []value) value { return f(arguments{name, args[1:], args[0]}) })
}

func (a arguments) names() []string {
	if !a.keywords.IsDict() {
		return nil
	}
	return a.keywords.AsDict().Keys
}

// has reports whether there is an argument for the parameter with an index and a name.
func (a arguments) has(i int, name string) bool {
	return i < len(a.positional) || (a.keywords.IsDict() && a.keywords.AsDict().Has(name))
}

// bind returns a value for each parameter, of which the first few are required. One that was left out
// is undefined. An argument that no parameter takes is an error, so none is ever ignored.
func (a arguments) bind(required int, parameters ...string) []value {
	if len(a.positional) > len(parameters) {
		refuse("%s with %d arguments", a.callee, len(a.positional))
	}
	bound := make([]value, len(parameters))
	copy(bound, a.positional)
	for _, name := range a.names() {
		i := slices.Index(parameters, name)
		if i < len(a.positional) {
			refuse("%s with the argument %q", a.callee, name)
		}
		bound[i] = a.keywords.AsDict().Data[name]
	}
	for i, name := range parameters[:required] {
		if !a.has(i, name) {
			fail("%s needs the argument %q", a.callee, name)
		}
	}
	return bound
}
