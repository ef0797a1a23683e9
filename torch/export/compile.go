package export

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/tensorfile"
)

// A program is a graph that is ready to run.
type program struct {
	signature signature
	main      callModule
	// The tensors among the inputs and the outputs come first in main. These say where each came from.
	inputOrder, outputOrder []int
	graph                   body // for finding what an output depends on
}

// A block is a function: a module's call, a region, a branch or the whole model. It borrows its inputs, keeps
// its values in registers of its own, and gives its caller new handles.
type block struct {
	size     int // its number of registers, the first of which hold the inputs
	steps    []step
	outputs  []any
	borrowed []bool // for each output, whether it needs a new handle
	slots    []int  // that it uses
	volatile []int  // those of them that the model writes to
}

// In a block, an operand's values have become these.
type (
	register  int
	stateSlot int
)

type step struct {
	action  action
	source  *node // for errors
	args    []any
	results []any      // each nil, a register or a []any of these
	dead    []register // after this step
}

// position is how many calls and regions of the nodes have been entered.
type position struct {
	calls, regions int
	made           map[call]bool // by the innermost of those calls, so far
}

func compile(model *part, g *graph) *program {
	p := &program{signature: g.signature, graph: g.body, main: callModule{part: model}}
	var inputs, outputs []any
	inputs, p.inputOrder, p.main.tensorsIn = tensorsFirst(asOperands(g.inputs))
	outputs, p.outputOrder, p.main.tensorsOut = tensorsFirst(g.outputs)
	p.main.inner = compileBlock(body{g.nodes, outputs}, valuesIn(inputs...), position{made: map[call]bool{}})
	return p
}

func compileBlock(source body, inputs []*value, at position) *block {
	b := &builder{block: &block{}, registers: map[*value]register{}}
	for _, v := range inputs {
		b.define(v)
	}
	for nodes := source.nodes; len(nodes) > 0; {
		nodes = nodes[b.next(nodes, at):]
	}
	b.outputs = b.operands(source.outputs)
	b.freeAfterLastUse(len(inputs))
	b.listState(source.nodes)
	return b.block
}

func (b *block) listState(nodes []*node) {
	listed := map[*value]bool{}
	for n := range everyNode(nodes) {
		for _, v := range n.operands() {
			if v.slot == nil || listed[v] {
				continue
			}
			listed[v] = true
			b.slots = append(b.slots, v.slot.index)
			if v.written {
				b.volatile = append(b.volatile, v.slot.index)
			}
		}
	}
}

// next adds one step, and returns how many nodes it stands for. Of a call and a region that begin together, the
// longer is the outer.
func (b *builder) next(nodes []*node, at position) int {
	n := nodes[0]
	inCall, inRegion := leading(nodes, callsOf, at.calls), leading(nodes, regionsOf, at.regions)
	switch {
	case inCall > inRegion:
		b.addCall(nodes[:inCall], at)
		return inCall
	case inRegion > 0:
		inputs, outputs := boundary(nodes[:inRegion])
		inner := compileBlock(body{nodes[:inRegion], asOperands(outputs)}, inputs, position{at.calls, at.regions + 1, at.made})
		b.add(n, enterRegion{n.regions[at.regions], inner}, asOperands(inputs), asOperands(outputs))
		return inRegion
	case n.branches != nil:
		inputs, _ := boundary(nodes[:1])
		taken := choice{compileBlock(n.branches[0], inputs, at), compileBlock(n.branches[1], inputs, at)}
		b.add(n, taken, append([]any{n.args[0].operand}, asOperands(inputs)...), n.results)
		return 1
	}
	var args []any
	for _, a := range n.args {
		args = append(args, a.operand)
	}
	b.add(n, actionOf(n), args, n.results)
	return 1
}

func actionOf(n *node) action {
	switch {
	case n.layer != nil:
		return callLayer{n.layer}
	case n.arithmetic != nil:
		return calculate{*n.arithmetic}
	}
	do := callOperator{op: operator(n.name), names: make([]string, len(n.args))}
	inOrder := true
	for i, a := range n.args {
		inOrder = inOrder && i < len(n.schema.Params) && n.schema.Params[i].Name == a.name
		if !inOrder {
			do.names[i] = a.name
		}
	}
	return do
}

// addCall puts a module's tensors before its numbers, since wrappers see only those.
func (b *builder) addCall(nodes []*node, at position) {
	called := nodes[0].calls[at.calls]
	taken, given := boundary(nodes)
	inputs, _, tensorsIn := tensorsFirst(asOperands(taken))
	outputs, _, tensorsOut := tensorsFirst(asOperands(given))
	p := called.part
	switch {
	case at.made[called]:
		p.refuse("the graph has one of its calls in several pieces")
	case tensorsIn == 0 || tensorsOut == 0:
		p.refuse("in the graph it takes no tensor, or gives none that is used")
	}
	p.called, at.made[called] = true, true
	inner := compileBlock(body{nodes, outputs}, valuesIn(inputs...), position{at.calls + 1, at.regions, map[call]bool{}})
	b.add(nodes[0], callModule{p, inner, tensorsIn, tensorsOut}, inputs, outputs)
}

// tensorsFirst also returns the index that each operand had, and the number of tensors.
func tensorsFirst(operands []any) (sorted []any, order []int, tensors int) {
	var others []int
	for i, operand := range operands {
		if v, ok := operand.(*value); ok && v.tensor {
			order = append(order, i)
		} else {
			others = append(others, i)
		}
	}
	tensors = len(order)
	order = append(order, others...)
	for _, i := range order {
		sorted = append(sorted, operands[i])
	}
	return sorted, order, tensors
}

func asOperands(values []*value) (operands []any) {
	for _, v := range values {
		operands = append(operands, v)
	}
	return operands
}

type builder struct {
	*block
	registers map[*value]register
}

func (b *builder) define(v *value) register {
	b.registers[v] = register(b.size)
	b.size++
	return b.registers[v]
}

func (b *builder) add(source *node, do action, args, results []any) {
	b.steps = append(b.steps, step{action: do, source: source, args: b.operands(args), results: b.results(results)})
}

func (b *builder) results(results []any) []any {
	compiled := make([]any, len(results))
	for i, result := range results {
		switch result := result.(type) {
		case *value:
			compiled[i] = b.define(result)
		case []any:
			compiled[i] = b.results(result)
		}
	}
	return compiled
}

func (b *builder) operands(operands []any) []any {
	compiled := slices.Clone(operands)
	for i, operand := range operands {
		switch operand := operand.(type) {
		case *value:
			compiled[i] = b.locate(operand)
		case []any:
			compiled[i] = b.operands(operand)
		}
	}
	return compiled
}

func (b *builder) locate(v *value) any {
	if v.slot != nil {
		return stateSlot(v.slot.index)
	}
	r, defined := b.registers[v]
	if !defined {
		native.Fail("%w", tensorfile.Damaged("its graph is broken: a value is used outside the nodes that compute it"))
	}
	return r
}

// freeAfterLastUse lets a tensor go as soon as Python would, or sooner.
func (b *builder) freeAfterLastUse(inputs int) {
	needed := make([]bool, b.size)
	for r := range inputs {
		needed[r] = true
	}
	for _, output := range b.outputs {
		r, own := output.(register)
		b.borrowed = append(b.borrowed, !own || needed[r])
		if own {
			needed[r] = true
		}
	}
	for i := range slices.Backward(b.steps) {
		s := &b.steps[i]
		for _, operand := range flatten([]any{s.results, s.args}) {
			if r, ok := operand.(register); ok && !needed[r] {
				needed[r] = true
				s.dead = append(s.dead, r)
			}
		}
	}
}
