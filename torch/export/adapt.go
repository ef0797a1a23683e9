package export

import (
	"math"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/torch"
)

// adapt frees a graph of what was true only where it was traced: in float32, on one device, at some sizes.
func (g *graph) adapt(c catalog) {
	for n := range everyNode(g.nodes) {
		operands := n.operands()
		switch {
		case n.schema == nil || len(operands) == 0:
		// Another device, or a size of 1, can give a tensor strides that a view refuses.
		case n.name == "aten::view" && len(n.args) == 2 && !operands[0].base.written:
			n.name, n.schema = "aten::reshape", c.schema("aten::reshape")
			n.args[1].name = "shape"
		case strings.HasPrefix(n.base(), "masked_fill") && len(n.args) == 3 && n.args[2].operand == -math.MaxFloat32:
			n.args[2].operand = lowest{}
		// Rotary embeddings multiply positions by frequencies with autocast off, since bfloat16 cannot count
		// past 256. A trace without autocast has no record of that.
		case slices.Contains(products, n.base()) && !slices.ContainsFunc(operands, isActivation):
			n.regions = append(slices.Clip(n.regions), &region{autocast: torch.Float32})
		}
	}
	noGrad := []*region{{}}
	for _, u := range g.updates {
		n := &node{name: "aten::copy_", schema: c.schema("aten::copy_"), args: []argument{{"self", u.target}, {"src", u.source}}}
		if u.target.slot != nil {
			n.regions = noGrad
		}
		u.target.written = true
		g.nodes = append(g.nodes, n)
	}
	g.updates = nil
	g.countUses()
}

// lowest stands for torch.finfo(x.dtype).min, where x is the operator's first argument. Under autocast, the
// number that a trace recorded would not fit x.
type lowest struct{}

func (lowest) of(x any) float64 {
	switch asTensor(x).DType() {
	case torch.Float16:
		return -0x1.ffcp15
	case torch.BFloat16:
		return -0x1.fep127
	}
	return -math.MaxFloat32
}

var products = []string{"matmul", "mm", "bmm", "einsum"}

func isActivation(v *value) bool { return (v.sources|v.base.sources)&fromActivation != 0 }
