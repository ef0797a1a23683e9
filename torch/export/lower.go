package export

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/pt2"
	"github.com/gallop-ml/gallop/internal/sym"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

// lowering turns an archive's JSON into a graph. It goes on past what cannot run, so as to name it all.
type lowering struct {
	*graph
	archive    *pt2.Archive
	outline    *outline
	catalog    catalog
	deviceType string // that the model was on

	err      error // the first damage
	problems []string
	reported map[string]bool
}

// scope is the names in one graph or subgraph, and where that graph is.
type scope struct {
	source   *pt2.Graph
	operands map[string]any
	regions  []*region
	depth    int
	cond     *node // the innermost that it is a branch of
}

const deepestSubgraph = 16

func (l *lowering) damaged(format string, args ...any) {
	if l.err == nil {
		l.err = tensorfile.Damaged("its graph is broken: %.300s", fmt.Sprintf(format, args...))
	}
}

func (l *lowering) cannotRun(subject, problem string) {
	if !l.reported[subject] {
		l.reported[subject] = true
		l.problems = append(l.problems, fmt.Sprintf("%s: %s", printable(subject), problem))
	}
}

// printable keeps a file's text from flooding or steering a terminal.
func printable(text string) string {
	quoted := fmt.Sprintf("%.200q", text)
	return quoted[1 : len(quoted)-1]
}

func (l *lowering) body(s *scope) (b body) {
	for i := 0; i < len(s.source.Nodes) && l.err == nil; i++ {
		b.nodes = append(b.nodes, l.lowerNode(s, &s.source.Nodes[i])...)
	}
	for _, output := range s.source.Outputs {
		b.outputs = append(b.outputs, l.operand(s, output.Value, nil))
	}
	return b
}

func (l *lowering) lowerNode(s *scope, source *pt2.Node) []*node {
	n := &node{calls: l.callsIn(source.Metadata.Stack), regions: s.regions}
	if s.cond != nil {
		n.calls = s.cond.calls
	}
	name, isOperator := operatorName(source.Target)
	n.name = name
	switch name {
	case "aten::_assert_tensor_metadata": // It insists on the export's dtype and device.
		return nil
	case "higher_order::wrap_with_set_grad_enabled", "higher_order::wrap_with_autocast":
		return l.lowerRegion(s, source)
	case "higher_order::cond":
		l.lowerCond(s, source, n)
		return []*node{n}
	}
	problem := ""
	if isOperator {
		n.schema, problem = l.catalog.find(name)
	} else if f, known := sym.Find(name[strings.LastIndexByte(name, '.')+1:]); known {
		n.arithmetic = &f
	} else {
		problem = "it is a Python function, which Gallop cannot call: take it out of the model"
	}
	if problem != "" {
		l.cannotRun(name, problem)
	}
	for _, input := range source.Inputs {
		if problem == "" {
			n.args = append(n.args, argument{input.Name, l.operand(s, input.Arg.Value, n)})
		}
	}
	for _, output := range source.Outputs {
		n.results = append(n.results, l.define(s, output.Value))
	}
	l.traceFlow(n)
	// An operator that writes to a buffer returns it, under a new name.
	if written := n.written(); len(written) == 1 && written[0].slot != nil && len(source.Outputs) == 1 && returnsView(n.schema) {
		l.bind(s, source.Outputs, []any{written[0]})
		n.results = nil
	}
	return []*node{n}
}

// callsIn reads nn_module_stack, which is "key,path,class" for each call, joined by semicolons.
func (l *lowering) callsIn(stack string) (calls []call) {
	for entry := range strings.SplitSeq(stack, ";") {
		key, rest, _ := strings.Cut(entry, ",")
		path, class, _ := strings.Cut(rest, ",")
		p := l.outline.byPath[path]
		if p == nil || class == "" || len(calls) == tensorfile.MaxDepth {
			continue
		}
		p.class = class
		if p.parent != nil {
			calls = append(calls, call{key, p})
		}
	}
	return calls
}

// operand resolves an argument of user, which is nil if no operator reads it here.
func (l *lowering) operand(s *scope, argument any, user *node) any {
	switch a := argument.(type) {
	case pt2.Ref:
		operand, defined := s.operands[a.Name]
		if !defined {
			l.damaged("%q is used before it is defined", a.Name)
		}
		if v, ok := operand.(*value); ok && v.slot != nil && user != nil {
			return l.useState(v.slot, user, s.cond != nil)
		}
		return operand
	case []any:
		list := make([]any, len(a))
		for i, item := range a {
			list[i] = l.operand(s, item, user)
		}
		return list
	case pt2.Device:
		return l.device(a.Type)
	case pt2.Unknown:
		l.cannotRun("an argument of kind "+string(a), "Gallop cannot pass it: take it out of the model, or upgrade Gallop")
		return nil
	case pt2.Subgraph:
		l.damaged("a graph is passed as a value")
		return nil
	}
	return argument
}

// device leaves on the CPU what a model on a GPU put there.
func (l *lowering) device(deviceType string) any {
	if deviceType == "cpu" && l.deviceType != "cpu" {
		return torch.CPU
	}
	return ownDevice{}
}

// useState picks among a tied tensor's names. The graph uses one for all, but each module has its own, and a
// program may untie them. It also notes a use that its owner's wrappers would not see.
func (l *lowering) useState(s *slot, user *node, inCond bool) *value {
	for _, c := range slices.Backward(user.calls) {
		if own := s.tie.owners[c.part]; own != nil {
			return l.stateValue(own)
		}
	}
	onlyItsType := user.base() == "type_as" || strings.HasPrefix(user.base(), "new_")
	if !onlyItsType {
		s.tie.strayed(user, inCond)
	}
	return l.stateValue(s)
}

func (l *lowering) stateValue(s *slot) *value {
	if l.state[s] == nil {
		v := &value{tensor: true, slot: s}
		v.base = v
		if s.role == parameter {
			v.sources = fromActivation
		}
		l.state[s] = v
	}
	return l.state[s]
}

// define makes the values that a node's result names.
func (l *lowering) define(s *scope, result any) any {
	switch r := result.(type) {
	case pt2.Ref:
		v := &value{tensor: r.Tensor, meta: s.source.Tensors[r.Name]}
		v.base = v
		s.operands[r.Name] = v
		return v
	case []any:
		list := make([]any, len(r))
		for i, item := range r {
			list[i] = l.define(s, item)
		}
		return list
	}
	return nil
}

// traceFlow passes on to a node's results what they depend on, and whose memory they share.
func (l *lowering) traceFlow(n *node) {
	var sources source
	operands := n.operands()
	for _, v := range operands {
		sources |= v.sources | v.base.sources
	}
	for _, v := range n.written() {
		v.base.written = true
		v.base.sources |= sources
	}
	for _, v := range valuesIn(n.results...) {
		if v.tensor { // A size says nothing of the elements.
			v.sources = sources
		}
		if n.schema != nil && returnsView(n.schema) && len(operands) > 0 {
			v.base = operands[0].base
		}
	}
}

// bind gives names to operands that exist already.
func (l *lowering) bind(s *scope, names []pt2.Argument, operands []any) {
	operands = flatten(operands)
	for i, name := range flatten(argumentValues(names)) {
		ref, named := name.(pt2.Ref)
		if named && i >= len(operands) {
			l.damaged("%q gets no value", ref.Name)
		} else if named {
			s.operands[ref.Name] = operands[i]
		}
	}
}

func argumentValues(arguments []pt2.Argument) (values []any) {
	for _, a := range arguments {
		values = append(values, a.Value)
	}
	return values
}

func flatten(items []any) (flat []any) {
	for _, item := range items {
		if list, ok := item.([]any); ok {
			flat = append(flat, flatten(list)...)
		} else {
			flat = append(flat, item)
		}
	}
	return flat
}
