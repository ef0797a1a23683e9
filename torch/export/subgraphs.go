package export

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/pt2"
	"github.com/gallop-ml/gallop/internal/tensorfile"
	"github.com/gallop-ml/gallop/torch"
)

// A subgraph's inputs become the operands themselves. So a parameter is known for one inside it too.

func inputsOf(source *pt2.Node) (inputs []any) {
	for _, input := range source.Inputs {
		inputs = append(inputs, input.Arg.Value)
	}
	return inputs
}

// lowerRegion returns the nodes of a region, to take its place. Its arguments are its settings, its graph, and
// that graph's inputs.
func (l *lowering) lowerRegion(s *scope, source *pt2.Node) []*node {
	inputs := inputsOf(source)
	at := slices.IndexFunc(inputs, func(input any) bool {
		_, isGraph := input.(pt2.Subgraph)
		return isGraph
	})
	r := &region{}
	switch at {
	case 1:
		r.grad = inputs[0] == true
	case 4:
		r = l.autocastRegion(inputs[0], inputs[1], inputs[2] == true)
	default:
		l.damaged("%s has the wrong arguments", source.Target)
		return nil
	}
	inner := *s
	inner.regions = append(slices.Clip(s.regions), r)
	b := l.subgraph(inner, inputs[at], inputs[at+1:])
	l.bind(s, source.Outputs, b.outputs)
	return b.nodes
}

func (l *lowering) autocastRegion(deviceType, dtype any, enabled bool) *region {
	r := &region{autocast: torch.Float32}
	if named, _ := deviceType.(string); named != l.deviceType {
		r.deviceType = named
	}
	switch {
	case !enabled:
	case dtype == torch.Float16 || dtype == nil && deviceType == "cuda":
		r.autocast = torch.Float16
	case dtype == torch.BFloat16 || dtype == nil:
		r.autocast = torch.BFloat16
	}
	return r
}

// lowerCond fills in n. Its arguments are the condition, two graphs, and a list of their inputs.
func (l *lowering) lowerCond(s *scope, source *pt2.Node, n *node) {
	inputs := inputsOf(source)
	if len(inputs) < 3 {
		l.damaged("cond has the wrong arguments")
		return
	}
	n.args = []argument{{"pred", l.operand(s, inputs[0], n)}}
	inner := *s
	inner.cond = n
	results := flatten(argumentValues(source.Outputs))
	for _, branch := range inputs[1:3] {
		b := l.subgraph(inner, branch, inputs[3:])
		b.outputs = flatten(b.outputs)
		if len(b.outputs) != len(results) {
			l.damaged("a branch of cond has %d results, and not %d", len(b.outputs), len(results))
		}
		n.branches = append(n.branches, b)
	}
	for _, result := range results {
		n.results = append(n.results, l.define(s, result))
	}
	l.traceFlow(n)
}

// subgraph lowers a graph in a copy of the scope that its arguments come from.
func (l *lowering) subgraph(s scope, graph any, arguments []any) body {
	encoded, _ := graph.(pt2.Subgraph)
	source, err := encoded.Graph()
	if s.depth == deepestSubgraph {
		err = tensorfile.OverLimit("its graphs are nested too deeply: the limit is %d levels", deepestSubgraph)
	}
	if l.err == nil {
		l.err = err
	}
	if l.err != nil {
		return body{}
	}
	operands := l.operand(&s, arguments, nil).([]any)
	s.source, s.operands = source, map[string]any{}
	s.depth++
	l.bind(&s, source.Inputs, operands)
	return l.body(&s)
}
