package export

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// FreezeUnused freezes the parameters that the named outputs can give no gradient, such as a pooler that a new
// head ignores, and returns their names. On several ranks, a parameter that trains must get one.
func (m *Model) FreezeUnused(outputs ...string) (frozen []string) {
	p := m.loaded().train
	known := names(p.signature.outputs)
	if len(outputs) == 0 {
		native.Fail("FreezeUnused: name the outputs that the loss uses, of %q", known)
	}
	r := reach{}
	for _, name := range outputs {
		i := slices.Index(known, name)
		if i < 0 {
			native.Fail("FreezeUnused: the exported model has no output %q: it gives %q", name, known)
		}
		r.add(valuesIn(p.graph.outputs[i]))
	}
	layers := r.follow(p.graph.nodes)

	b, used := bind(m), map[*torch.Tensor]bool{}
	for v := range r {
		if v.slot != nil {
			used[b.state[v.slot.index]] = true
		}
	}
	for _, layer := range layers {
		for _, s := range layer.slots {
			used[b.state[s.index]] = true
		}
	}
	for _, s := range m.design.outline.slots {
		if t := b.state[s.index]; s.role == parameter && t != nil && !used[t] && t.RequiresGrad() {
			t.SetRequiresGrad(false).SetGrad(nil)
			frozen = append(frozen, s.name)
		}
	}
	return frozen
}

// reach is the values that a gradient may flow to, with those whose memory they share.
type reach map[*value]bool

func (r reach) add(values []*value) {
	for _, v := range values {
		dtype := v.meta.DType.Torch()
		if v.slot != nil || v.tensor && (dtype == 0 || dtype.IsFloatingPoint() || dtype.IsComplex()) {
			r[v], r[v.base] = true, true
		}
	}
}

// follow goes back through the nodes, and returns the layers on the way.
func (r reach) follow(nodes []*node) (layers []*part) {
	for _, n := range slices.Backward(slices.Collect(everyNode(nodes))) {
		reached := slices.ContainsFunc(valuesIn(n.results...), func(v *value) bool { return r[v] }) ||
			slices.ContainsFunc(n.written(), func(v *value) bool { return r[v.base] })
		if !reached || n.base() == "detach" || !n.records() {
			continue
		}
		r.add(n.operands())
		if n.layer != nil {
			layers = append(layers, n.layer)
		}
	}
	return layers
}

// records is false under no_grad.
func (n *node) records() bool {
	for _, r := range slices.Backward(n.regions) {
		if r.autocast == 0 {
			return r.grad
		}
	}
	return true
}
