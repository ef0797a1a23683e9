package chat

import (
	"fmt"
	"slices"
	"time"

	"github.com/ardanlabs/jinja"
)

// A renderer is the state of one call of a Template's method, which may render more than once.
type renderer struct {
	budget
	program   *jinja.Template
	variables map[string]value
	messages  []value
	pieces    map[identity][]piece // nil unless the sources matter
	kinds     map[*jinja.List]kind
	now       time.Time

	line      int
	outputs   []*builder // the text, then that of each macro or captured block that is running
	generated []generated
	compared  value // the right side of the last comparison
}

// generated is the text of a generation tag, and where transformers takes it to start.
type generated struct {
	start int
	text  string
}

// A rendering is a template's text.
type rendering struct {
	text      string
	pieces    []piece
	generated []generated
}

func (r *renderer) render(messages []value, generationPrompt bool) (rendering, error) {
	r.variables["v_messages"] = jinja.NewList(messages)
	r.variables["v_add_generation_prompt"] = jinja.NewBool(generationPrompt)
	out := &builder{r: r}
	r.outputs = []*builder{out}
	r.generated = nil
	err := catch(func() {
		if _, err := r.program.RenderValues(r.variables); err != nil {
			fail("%v", err)
		}
	})
	if err != nil {
		return rendering{}, fmt.Errorf("rendering line %d of the chat template: %w", r.line, err)
	}
	return rendering{out.text.String(), out.pieces, r.generated}, nil
}

// bindings are the functions that the rewritten source calls.
var bindings = map[string]func(r *renderer, args []value) value{
	"visit":     (*renderer).visit,
	"write":     (*renderer).write,
	"capture":   (*renderer).capture,
	"release":   (*renderer).release,
	"generated": (*renderer).generate,
	"assign":    (*renderer).assign,
	"unpack":    (*renderer).unpack,
	"macro":     (*renderer).macro,
	"invoke":    (*renderer).invoke,
	"mapping":   (*renderer).mapping,
	"spread":    (*renderer).spread,
	"number":    (*renderer).number,
	"defined":   func(_ *renderer, a []value) value { return defined(a[0], "the variable loop") },
	"list":      func(r *renderer, a []value) value { return r.sequence(listKind, a...) },
	"tuple":     func(r *renderer, a []value) value { return r.sequence(tupleKind, a...) },
	"iterate":   func(r *renderer, a []value) value { return jinja.NewList(r.items(a[0])) },
	"attribute": func(r *renderer, a []value) value { return r.attribute(a[0], a[1].AsString()) },
	"subscript": func(r *renderer, a []value) value { return r.subscript(a[0], a[1]) },
	"slice":     func(r *renderer, a []value) value { return r.slice(a[0], a[1], a[2], a[3]) },
	"binary":    func(r *renderer, a []value) value { return r.binary(a[0].AsString(), a[1], a[2]) },
	"compared":  func(r *renderer, _ []value) value { return r.compared },
	"compare": func(r *renderer, a []value) value {
		r.compared = a[2]
		return jinja.NewBool(r.compare(a[0].AsString(), a[1], a[2]))
	},
	"filter": func(r *renderer, a []value) value {
		return r.filter(a[2], arguments{a[0].AsString(), a[3:], a[1]})
	},
	"test": func(r *renderer, a []value) value {
		return jinja.NewBool(r.test(a[2], arguments{a[0].AsString(), a[3:], a[1]}))
	},
}

func (r *renderer) bind() {
	for name, f := range bindings {
		r.variables[name] = object(functionKind, func(args []value) value { return f(r, args) })
	}
	for name, f := range globals {
		r.variables["v_"+name] = function(name, func(a arguments) value { return f(r, a) })
	}
}

func (r *renderer) visit(args []value) value {
	if line := r.integer(args[0]); line > 0 {
		r.line = line
	}
	r.spend(r.integer(args[1]))
	return jinja.None()
}

func (r *renderer) write(args []value) value {
	r.spend(1)
	r.outputs[len(r.outputs)-1].add(r.str(args[0]))
	return jinja.None()
}

func (r *renderer) capture([]value) value {
	r.descend(len(r.outputs))
	r.outputs = append(r.outputs, &builder{r: r})
	return jinja.None()
}

func (r *renderer) release([]value) value {
	last := len(r.outputs) - 1
	text := r.outputs[last].value()
	r.outputs = r.outputs[:last]
	return text
}

func (r *renderer) generate(args []value) value {
	r.allocate(1, valueBytes)
	r.generated = append(r.generated, generated{r.outputs[0].Len(), args[0].AsString()})
	return r.write(args)
}

func (r *renderer) assign(args []value) value {
	if !r.is(args[0], namespaceKind) {
		fail("it assigns the attribute %q of a value of type %s, which is not a namespace", args[1].AsString(), r.kind(args[0]))
	}
	r.allocate(1, valueBytes)
	open(args[0]).AsDict().Set(args[1].AsString(), args[2])
	return jinja.None()
}

func (r *renderer) unpack(args []value) value {
	items := r.items(args[0])
	if len(items) != r.integer(args[1]) {
		fail("it unpacks %d values into %d names", len(items), r.integer(args[1]))
	}
	return jinja.NewList(items)
}

func (r *renderer) mapping(args []value) value {
	dict := r.dict(len(args) / 2)
	for pair := range slices.Chunk(args, 2) {
		if !pair[0].IsString() {
			refuse("a dict with a key of type %s", r.kind(pair[0]))
		}
		r.read(pair[0].AsString())
		dict.AsDict().Set(pair[0].AsString(), pair[1])
	}
	return dict
}

// spread takes the dict after **, and the keywords and values before it.
func (r *renderer) spread(args []value) value {
	entries := slices.Clone(args[1:])
	for _, pair := range r.pairs(args[0]) {
		entries = append(entries, pair.AsList().Items...)
	}
	keywords := r.mapping(entries)
	if 2*keywords.AsDict().Len() < len(entries) {
		fail("it passes an argument twice")
	}
	return keywords
}

func (r *renderer) number(args []value) value {
	if !isNumber(args[0]) {
		fail("it gives a sign to a value of type %s", r.kind(args[0]))
	}
	return args[0]
}

// macro takes a name, the library's macro and the names of the parameters. The library's macro takes a
// list that says which arguments were given, and then all of them in order.
func (r *renderer) macro(args []value) value {
	r.allocate(1, entryBytes)
	var parameters []string
	for _, parameter := range args[2:] {
		parameters = append(parameters, parameter.AsString())
	}
	return function(args[0].AsString(), func(a arguments) value {
		r.spend(len(parameters))
		bound := a.bind(0, parameters...)
		passed := make([]value, len(parameters))
		for i, parameter := range parameters {
			passed[i] = jinja.NewBool(a.has(i, parameter))
		}
		line := r.line
		r.capture(nil)
		open(args[1], append([]value{jinja.NewList(passed)}, bound...)...)
		r.line = line
		return r.release(nil)
	})
}

func (r *renderer) invoke(args []value) value {
	if args[0].IsUndefined() {
		fail("it calls a function or method that is undefined, or that would change a list or a dict")
	}
	if !r.is(args[0], functionKind) {
		fail("it calls a value of type %s", r.kind(args[0]))
	}
	return open(args[0], args[1:]...)
}

func defined(v value, what string) value {
	if v.IsUndefined() {
		fail("%s is undefined", what)
	}
	return v
}
