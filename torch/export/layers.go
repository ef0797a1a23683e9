package export

import (
	"maps"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/pt2"
)

// LoRA, fp8, tensor parallelism and SyncBatchNorm look for Gallop's own layers. So a module becomes one, if its
// nodes in every graph are exactly what that layer computes.

// callsTo returns the runs of nodes that are directly in each module, one for each call.
func callsTo(nodes []*node) map[*part][][]*node {
	runs := map[*part][][]*node{}
	for len(nodes) > 0 {
		count := 1
		for count < len(nodes) && slices.Equal(nodes[count].calls, nodes[0].calls) {
			count++
		}
		if p := nodes[0].within(); p != nil {
			runs[p] = append(runs[p], nodes[:count])
		}
		nodes = nodes[count:]
	}
	return runs
}

// rewrite says what takes the place of some nodes: a layer's call, or nothing.
type rewrite map[*node]*node

func adoptLayers(o *outline, graphs []*graph) {
	runs, rewrites := make([]map[*part][][]*node, len(graphs)), rewrite{}
	for i, g := range graphs {
		runs[i] = callsTo(g.nodes)
	}
	for _, p := range o.parts {
		proposed, linear, norm := rewrite{}, isLinear(p), newBatchNorm(p)
		fits := p.refusal == "" && (linear || norm != nil)
		for i, g := range graphs {
			if linear {
				fits = fits && proposed.linear(p, runs[i][p])
			} else {
				fits = fits && proposed.batchNorm(p, norm, g, slices.Concat(runs[i][p]...), i == 0)
			}
		}
		if fits && len(proposed) > 0 {
			p.linear, p.norm = linear, norm
			maps.Copy(rewrites, proposed)
		}
	}
	for _, g := range graphs {
		g.apply(rewrites)
	}
}

func (g *graph) apply(r rewrite) {
	var nodes []*node
	for _, n := range g.nodes {
		if other, replaced := r[n]; !replaced {
			nodes = append(nodes, n)
		} else if other != nil {
			nodes = append(nodes, other)
		}
	}
	g.nodes = nodes
	g.updates = slices.DeleteFunc(g.updates, func(u update) bool { return u.target.slot != nil && u.target.slot.owner.norm != nil })
	g.countUses()
}

func layerCall(p *part, last *node, input, output any) *node {
	return &node{layer: p, name: p.class, args: []argument{{"input", input}}, results: []any{output}, calls: last.calls, regions: last.regions}
}

// isOwn reports whether an operand is one of a part's tensors, or is None as that tensor is.
func (p *part) isOwn(operand any, key string) bool {
	v, _ := operand.(*value)
	if own := p.slot(key); own != nil {
		return v != nil && v.slot == own
	}
	return operand == nil
}

// hasOnly reports whether all of a part's tensors have one of some keys and roles.
func (p *part) hasOnly(roles map[string]role) bool {
	return !slices.ContainsFunc(p.slots, func(s *slot) bool {
		r, listed := roles[s.key]
		return !listed || r != s.role
	})
}

func isLinear(p *part) bool {
	return p.parent != nil && p.class == "torch.nn.modules.linear.Linear" && len(p.children) == 0 &&
		p.hasOnly(map[string]role{"weight": parameter, "bias": parameter}) && p.slot("weight") != nil && len(p.slot("weight").stored.Shape) == 2
}

func (r rewrite) linear(p *part, calls [][]*node) bool {
	for _, nodes := range calls {
		nodes = slices.DeleteFunc(slices.Clone(nodes), (*node).isBookkeeping)
		if len(nodes) == 0 {
			continue
		}
		last := nodes[len(nodes)-1]
		inputs, outputs := boundary(nodes)
		inputs = slices.DeleteFunc(inputs, func(v *value) bool { return !v.tensor })
		output := firstResult(last)
		if len(inputs) != 1 || output == nil || slices.ContainsFunc(outputs, func(v *value) bool { return v != output }) ||
			!computesLinear(p, nodes) || !sameButLast(inputs[0].meta, output.meta) {
			return false
		}
		for _, n := range nodes {
			r[n] = nil
		}
		r[last] = layerCall(p, last, inputs[0], output)
	}
	return true
}

func firstResult(n *node) *value {
	if len(n.results) == 0 {
		return nil
	}
	v, _ := n.results[0].(*value)
	return v
}

// computesLinear knows the operator, and what it decomposes into: one product with the transposed weight,
// between changes of shape. A Python hook on the module would add something else.
func computesLinear(p *part, nodes []*node) bool {
	products, biases := 0, 0
	for _, n := range nodes {
		switch n.base() {
		case "linear":
			return len(nodes) == 1 && p.isOwn(n.arg("weight"), "weight") && p.isOwn(n.arg("bias"), "bias")
		case "view", "_unsafe_view", "clone", "expand", "unsqueeze", "squeeze":
		case "permute", "t":
			if !p.isOwn(n.arg("self"), "weight") {
				return false
			}
		case "mm", "bmm":
			products++
		case "addmm":
			products++
			biases++
		case "add":
			if p.slot("bias") == nil || !p.isOwn(n.arg("other"), "bias") {
				return false
			}
			biases++
		default:
			return false
		}
	}
	return products == 1 && biases == len(p.slots)-1
}

func sameButLast(a, b pt2.TensorMeta) bool {
	n := len(a.Sizes)
	return n > 0 && n == len(b.Sizes) && slices.Equal(a.Sizes[:n-1], b.Sizes[:n-1])
}

// batchNorm is the settings of such a layer.
type batchNorm struct {
	channels      int
	momentum, eps float64
	// A subclass may do more than normalise, as timm's BatchNormAct2d does. It holds the layer under its own path.
	embedded bool
}

var batchNormRoles = map[string]role{
	"weight": parameter, "bias": parameter, "running_mean": buffer, "running_var": buffer, "num_batches_tracked": buffer,
}

func newBatchNorm(p *part) *batchNorm {
	statistics := 0
	for _, s := range p.slots {
		if s.role == buffer {
			statistics++
		}
	}
	if p.parent == nil || !strings.Contains(p.class, "BatchNorm") || !p.hasOnly(batchNormRoles) || statistics != 0 && statistics != 3 {
		return nil
	}
	return &batchNorm{embedded: !strings.HasPrefix(p.class, "torch.nn.modules.batchnorm.") || len(p.children) > 0}
}

// batchNorm leaves a layer alone if it was exported frozen in a model that trains: that is how it is to stay.
func (r rewrite) batchNorm(p *part, settings *batchNorm, g *graph, nodes []*node, training bool) bool {
	tracks := p.slot("running_mean") != nil
	var norms, counts int
	for _, n := range nodes {
		switch {
		case isBatchNorm(n):
			if usesBatch(n) != (training || !tracks) || !settings.agree(p, n) {
				return false
			}
			r[n] = layerCall(p, n, n.arg("input"), n.results[0])
			norms++
		case tracks && strings.TrimSuffix(n.base(), "_") == "add" && p.isOwn(n.arg("self"), "num_batches_tracked") && n.arg("other") == 1 && !anyUsed(n.results):
			r[n] = nil
			counts++
		}
	}
	for _, s := range p.slots {
		want := norms
		if s.key == "num_batches_tracked" {
			want = counts
		}
		if v := g.state[s]; v == nil || v.uses != want {
			return false
		}
	}
	return !training || norms > 0 && (!tracks || counts == norms)
}

func isBatchNorm(n *node) bool { return n.schema != nil && strings.Contains(n.base(), "batch_norm") }

// usesBatch tells a batch norm that is training from one that uses its running statistics.
func usesBatch(n *node) bool {
	return n.arg("training") == true || strings.Contains(n.base(), "with_update")
}

// agree takes a node's settings, and reports whether it is the part's whole normalisation, like any before it.
func (b *batchNorm) agree(p *part, n *node) bool {
	input, _ := n.arg("input").(*value)
	momentum, constantMomentum := n.arg("momentum").(float64)
	eps, _ := n.arg("eps").(float64)
	if input == nil || len(input.meta.Sizes) < 2 || firstResult(n) == nil || anyUsed(n.results[1:]) {
		return false
	}
	for _, key := range []string{"weight", "bias", "running_mean", "running_var"} {
		if !p.isOwn(n.arg(key), key) {
			return false
		}
	}
	own := batchNorm{input.meta.Sizes[1].Int, momentum, eps, b.embedded}
	if b.channels == 0 {
		*b = own
	}
	return *b == own && constantMomentum && own.channels > 0 && momentum >= 0 && momentum <= 1 && eps > 0
}

func anyUsed(results []any) bool {
	return slices.ContainsFunc(valuesIn(results...), func(v *value) bool { return v.uses > 0 })
}
