package export

import (
	"iter"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/pt2"
	"github.com/gallop-ml/gallop/internal/sym"
	"github.com/gallop-ml/gallop/torch"
)

// graph is one archive's computation, between being read and being compiled.
type graph struct {
	body
	signature signature
	inputs    []*value
	updates   []update
	state     map[*slot]*value
}

// body is nodes in order, and the operands that they end in.
type body struct {
	nodes   []*node
	outputs []any
}

// update is a new value for a buffer or an input, which a decomposed graph returns rather than writes.
type update struct {
	target *value
	source any
}

// A value is a tensor or a number that is known only when the graph runs.
type value struct {
	tensor bool
	meta   pt2.TensorMeta
	slot   *slot  // if it is the model's own
	base   *value // whose memory it may share, or itself
	uses   int

	written bool // in place; set on the base
	sources source
}

// source is a set of the things that a value is computed from.
type source uint8

const (
	fromInput      source = 1 << iota
	fromActivation        // a parameter, or an input that is floating-point
)

// An operand is a constant, a *value, ownDevice, or a []any of operands.

// ownDevice stands for the device that the model is on.
type ownDevice struct{}

// A node is one of: an operator, arithmetic on numbers, a cond with its two branches, or a call of one of
// Gallop's layers.
type node struct {
	schema     *native.Schema
	arithmetic *sym.Function
	branches   []body
	layer      *part

	name    string // such as "aten::add.Tensor"
	args    []argument
	results []any // each nil, a *value or a []any of these

	calls   []call // from the outermost, without the model's own
	regions []*region
}

type argument struct {
	name    string
	operand any
}

// call is one call of a module.
type call struct {
	key  string
	part *part
}

// A region is code inside torch.no_grad, torch.enable_grad or torch.autocast.
type region struct {
	grad       bool
	autocast   torch.DType // 0 for a region that sets grad; Float32 turns autocast off
	deviceType string      // that autocast is for, or "" for the model's own
}

// base returns an operator's name without its namespace and overload.
func (n *node) base() string {
	name, _, _ := strings.Cut(strings.TrimPrefix(n.name, "aten::"), ".")
	return name
}

// arg returns nil for an argument that is None or left out.
func (n *node) arg(name string) any {
	if i := slices.IndexFunc(n.args, func(a argument) bool { return a.name == name }); i >= 0 {
		return n.args[i].operand
	}
	return nil
}

// within returns the innermost module that the node is in, or nil for the model itself.
func (n *node) within() *part {
	if len(n.calls) == 0 {
		return nil
	}
	return n.calls[len(n.calls)-1].part
}

func (n *node) isIn(p *part) bool {
	return p.parent == nil || slices.ContainsFunc(n.calls, func(c call) bool { return c.part == p })
}

// valuesIn lists the values among operands or results.
func valuesIn(operands ...any) (values []*value) {
	for _, operand := range operands {
		switch operand := operand.(type) {
		case *value:
			values = append(values, operand)
		case []any:
			values = append(values, valuesIn(operand...)...)
		}
	}
	return values
}

// operands lists the values that a node itself reads, and those that its branches return.
func (n *node) operands() (values []*value) {
	for _, a := range n.args {
		values = append(values, valuesIn(a.operand)...)
	}
	for _, branch := range n.branches {
		values = append(values, valuesIn(branch.outputs...)...)
	}
	return values
}

// written lists the operands that a node changes in place.
func (n *node) written() (values []*value) {
	if n.schema == nil {
		return nil
	}
	for _, p := range n.schema.Params {
		// The schemas of the normalisations do not say that they write their running statistics.
		statistics := strings.HasPrefix(p.Name, "running_") && !strings.HasSuffix(n.base(), "_functional") &&
			(n.arg("training") == true || n.arg("use_input_stats") == true)
		if p.Written || statistics {
			values = append(values, valuesIn(n.arg(p.Name))...)
		}
	}
	return values
}

// isBookkeeping is true of arithmetic on sizes, and of assertions.
func (n *node) isBookkeeping() bool {
	return !slices.ContainsFunc(valuesIn(n.results...), isTensor) && len(n.written()) == 0 && n.branches == nil
}

func isTensor(v *value) bool { return v.tensor }

// everyNode yields nodes in order, those of a cond's branches before the cond.
func everyNode(nodes []*node) iter.Seq[*node] {
	return func(yield func(*node) bool) {
		for _, n := range nodes {
			for _, branch := range n.branches {
				for inner := range everyNode(branch.nodes) {
					if !yield(inner) {
						return
					}
				}
			}
			if !yield(n) {
				return
			}
		}
	}
}

// countUses counts the reads of each value, but not by the graph's updates.
func (g *graph) countUses() {
	reads := valuesIn(g.outputs...)
	for n := range everyNode(g.nodes) {
		reads = append(reads, n.operands()...)
	}
	for _, v := range reads {
		v.uses = 0
	}
	for _, v := range reads {
		v.uses++
	}
}

// boundary returns the values that some nodes take from outside, by first use, and those that they leave
// for others, the last one first. The model's own tensors are neither.
func boundary(nodes []*node) (inputs, outputs []*value) {
	uses, made := map[*value]int{}, map[*value]bool{}
	for n := range everyNode(nodes) {
		for _, v := range valuesIn(n.results...) {
			made[v] = true
		}
		for _, v := range n.operands() {
			if uses[v] == 0 && !made[v] && v.slot == nil {
				inputs = append(inputs, v)
			}
			uses[v]++
		}
	}
	for _, n := range slices.Backward(nodes) {
		for _, v := range valuesIn(n.results...) {
			if v.uses > uses[v] {
				outputs = append(outputs, v)
			}
		}
	}
	return inputs, outputs
}

// leading returns how many nodes at the start have the same element at a depth of their calls or regions.
func leading[T comparable](nodes []*node, stack func(*node) []T, depth int) int {
	first := stack(nodes[0])
	for i, n := range nodes {
		if len(stack(n)) <= depth || stack(n)[depth] != first[depth] {
			return i
		}
	}
	return len(nodes)
}

func callsOf(n *node) []call      { return n.calls }
func regionsOf(n *node) []*region { return n.regions }
