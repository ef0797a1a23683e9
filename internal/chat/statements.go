package chat

import (
	"fmt"
	"slices"
	"strings"
)

// A rewriter turns a template's tokens into source for the library. A template's variable x is
// called v_x there, so that it meets neither the library's names nor the functions in bindings.
type rewriter struct {
	tokens []token
	at     int
	depth  int
	code   []string

	scope      *scope
	scopes     []*scope
	aliases    map[string]string // the code for the variables that a loop's filter reads
	assignedAt map[string]int    // the token at which each attribute of a namespace was last assigned
	generation bool              // whether there is a generation tag
}

func (w *rewriter) run() string {
	w.assignedAt = map[string]int{}
	w.scoped(false, func() { w.body() })
	for _, s := range w.scopes {
		s.fill(w.code)
	}
	return strings.Join(w.code, "")
}

// statement formats a tag. The library takes quadratic time to parse tags with no text between them,
// and trims the newline.
func statement(format string, args ...any) string {
	return "{% " + fmt.Sprintf(format, args...) + " %}\n"
}

func (w *rewriter) emit(format string, args ...any) {
	w.code = append(w.code, statement(format, args...))
}

func (w *rewriter) do(format string, args ...any) { w.emit("set _ = "+format, args...) }

// visit returns the call that notes the present tag's line, and charges a step for each of its tokens.
func (w *rewriter) visit() string {
	length := slices.IndexFunc(w.tokens[w.at:], func(t token) bool {
		return t.kind == symbolToken && (t.text == "%}" || t.text == "}}")
	})
	return fmt.Sprintf("visit(%d, %d)", w.peek().line, length+1)
}

// nest guards the parsers' stacks. Its result ends the level.
func (w *rewriter) nest() func() {
	w.depth++
	if w.depth > maxDepth {
		fail("it is nested more than %d deep", maxDepth)
	}
	return func() { w.depth-- }
}

// body rewrites statements up to a tag that starts with one of ends, and returns that word.
func (w *rewriter) body(ends ...string) string {
	defer w.nest()()
	for {
		switch t := w.next(); {
		case t.kind == endOfSource && len(ends) == 0:
			return ""
		case t.kind == endOfSource:
			fail("it ends before {%% %s %%}", ends[len(ends)-1])
		case t.kind == dataToken:
			w.do("write(%s)", quote(t.text))
		case t.text == "{{":
			w.do("%s or write(%s)", w.visit(), w.tuple(w.expression))
			w.expect("}}")
		case slices.ContainsFunc(ends, w.sees):
			return w.name()
		default:
			w.tag()
		}
	}
}

// block rewrites the end of a tag, and the body that follows.
func (w *rewriter) block(ends ...string) string {
	w.accept(":")
	w.expect("%}")
	return w.body(ends...)
}

func (w *rewriter) tag() {
	w.do("%s", w.visit())
	switch word := w.name(); word {
	case "if":
		w.ifTag()
	case "for":
		w.forTag()
	case "set":
		w.setTag()
	case "macro":
		w.macroTag()
	case "generation":
		w.generation = true
		w.do("generated(%s)", w.captured("endgeneration"))
	case "break", "continue":
		if !w.scope.loop {
			fail("{%% %s %%} is not directly in a loop", word)
		}
		w.scope.jumps = true
		w.emit("%s", word)
	case "autoescape", "block", "call", "extends", "filter", "from", "import", "include", "print", "with":
		refuse("the tag %q", word)
	default:
		fail("the tag %q is unknown or out of place", word)
	}
	w.expect("%}")
}

func (w *rewriter) ifTag() {
	w.emit("if %s", w.tuple(w.or))
	w.scope.branches++
	end := w.block("elif", "else", "endif")
	for end == "elif" {
		w.emit("elif %s or %s", w.visit(), w.tuple(w.or))
		end = w.block("elif", "else", "endif")
	}
	if end == "else" {
		w.emit("else")
		w.block("endif")
	}
	w.scope.branches--
	w.emit("endif")
}

func (w *rewriter) forTag() {
	targets := w.targets()
	w.expect("in")
	header := fmt.Sprintf("for item in iterate(%s)", w.tuple(w.or))
	filterStart := w.at
	if w.accept("if") {
		header += " if " + w.loopFilter(targets)
	}
	filter := w.tokens[filterStart:w.at]
	if w.sees("recursive") {
		refuse("a recursive loop")
	}

	end, jumps := "", false
	w.scoped(true, func() {
		w.emit("%s", header)
		w.scope.start = w.reserve()
		w.assign(targets, "item")
		end = w.block("else", "endfor")
		jumps = w.scope.jumps
	})
	// Jinja filters an item when the loop reaches it, and the library filters them all first.
	for _, t := range filter {
		if t.kind == nameToken && w.assignedAt[t.text] > filterStart {
			refuse("a loop that assigns the attribute %q, which its filter reads,", t.text)
		}
	}
	if end == "else" && jumps {
		// Jinja runs the else if no pass reached the end of the body.
		refuse("a loop with an else and a break or continue")
	}
	if end == "else" {
		w.emit("else")
		w.scoped(false, func() { w.block("endfor") })
	}
	w.emit("endfor")
}

func (w *rewriter) loopFilter(targets []string) string {
	w.aliases = map[string]string{}
	defer clear(w.aliases)
	for i, target := range targets {
		w.aliases[target] = "item"
		if len(targets) > 1 {
			w.aliases[target] = fmt.Sprintf("unpack(item, %d)[%d]", len(targets), i)
		}
	}
	var code string
	w.scoped(false, func() { code = fmt.Sprintf("(%s or %s)", w.visit(), w.expression()) })
	return code
}

// targets reads the names that a for or set tag assigns.
func (w *rewriter) targets() []string {
	bracketed := w.accept("(")
	names := []string{w.name()}
	for w.accept(",") {
		names = append(names, w.name())
	}
	if bracketed {
		w.expect(")")
	}
	return names
}

func (w *rewriter) assign(targets []string, value string) {
	if len(targets) == 1 {
		w.emit("set %s = %s", w.scope.store(targets[0]), value)
		return
	}
	w.emit("set parts = unpack(%s, %d)", value, len(targets))
	for i, target := range targets {
		w.emit("set %s = parts[%d]", w.scope.store(target), i)
	}
}

func (w *rewriter) setTag() {
	targets := w.targets()
	if len(targets) > 1 || !w.accept(".") {
		w.assign(targets, w.assigned())
		return
	}
	attribute := w.name()
	w.assignedAt[attribute] = w.at
	w.do("assign(%s, %s, %s)", w.scope.load(targets[0]), quote(attribute), w.assigned())
}

// assigned returns the value of a set tag, which is an expression or a block.
func (w *rewriter) assigned() string {
	if w.accept("=") {
		return w.tuple(w.expression)
	}
	filtered := w.filters("release()")
	w.captured("endset")
	return filtered
}

// captured rewrites a block whose text is a value, and returns the code that gives the value.
func (w *rewriter) captured(end string) string {
	w.do("capture()")
	w.scoped(false, func() { w.block(end) })
	return "release()"
}

func (w *rewriter) macroTag() {
	name := w.name()
	header := w.reserve()
	variables, names := []string{"given"}, []string{quote(name), "body"}
	w.scoped(false, func() {
		w.scope.macro = true
		w.expect("(")
		w.list(")", func() {
			parameter := w.name()
			variable := w.scope.parameter(parameter)
			if w.accept("=") {
				w.emit("if not given[%d]", len(variables)-1)
				w.emit("set %s = %s or %s", variable, w.visit(), w.expression())
				w.emit("endif")
			}
			variables = append(variables, variable)
			names = append(names, quote(parameter))
		})
		w.block("endmacro")
	})
	w.code[header] = statement("macro body(%s)", strings.Join(variables, ", "))
	w.emit("endmacro")
	w.emit("set %s = macro(%s)", w.scope.store(name), strings.Join(names, ", "))
}
