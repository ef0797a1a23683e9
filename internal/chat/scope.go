package chat

import "fmt"

// A scope is a part of a template whose assignments Jinja forgets when it ends: a pass of a loop, a
// macro, or a captured block. The library forgets them only after a whole loop or a macro, so the
// rewritten source saves the variables and puts them back.
type scope struct {
	parent      *scope
	id          int
	loop, macro bool
	jumps       bool // it has a break or a continue
	branches    int  // how many if tags are open

	mentioned map[string]bool
	stored    []string
	fresh     []string // assigned, outside any if, before they are read

	before, start, after int // places in the rewriter's code
}

// reserve leaves a place in the code for statements that are known later.
func (w *rewriter) reserve() int {
	w.code = append(w.code, "")
	return len(w.code) - 1
}

func (w *rewriter) scoped(loop bool, rewrite func()) {
	s := &scope{parent: w.scope, id: len(w.scopes), loop: loop, mentioned: map[string]bool{}}
	w.scopes = append(w.scopes, s)
	w.scope = s
	s.before = w.reserve()
	s.start = w.reserve()
	rewrite()
	s.after = w.reserve()
	w.scope = s.parent
}

func (s *scope) load(name string) string {
	if name == "varargs" || name == "kwargs" || name == "caller" || name == "self" {
		if !s.mentions(name) {
			refuse("the variable %q", name)
		}
	}
	s.mentioned[name] = true
	return "v_" + name
}

func (s *scope) parameter(name string) string {
	if _, constant := constants[name]; constant || name == "loop" {
		refuse("assigning to %q", name)
	}
	s.mentioned[name] = true
	return "v_" + name
}

func (s *scope) store(name string) string {
	if !s.mentioned[name] && s.branches == 0 {
		s.fresh = append(s.fresh, name)
	}
	s.stored = append(s.stored, name)
	return s.parameter(name)
}

func (s *scope) mentions(name string) bool {
	return s != nil && (s.mentioned[name] || s.parent.mentions(name))
}

// fill writes the scope's statements into the places that it reserved.
func (s *scope) fill(code []string) {
	var save, restore, undefine []byte
	if s.parent != nil && !s.macro {
		for _, name := range s.stored {
			saved := fmt.Sprintf("saved%d_%s", s.id, name)
			save = append(save, statement("set %s = v_%s", saved, name)...)
			restore = append(restore, statement("set v_%s = %s", name, saved)...)
		}
	}
	// In Jinja such a variable hides the caller's from the start of the scope, and not from its assignment.
	for _, name := range s.fresh {
		if !s.parent.mentions(name) {
			undefine = append(undefine, statement("set v_%s = undefined", name)...)
		}
	}
	charge := statement("set _ = visit(0, %d)", 1+3*len(s.stored))
	code[s.before] = charge + string(save)
	if s.loop {
		code[s.start] = charge + string(restore) + string(undefine)
		return
	}
	code[s.start] = string(undefine)
	code[s.after] = string(restore)
}
