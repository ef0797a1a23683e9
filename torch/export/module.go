package export

import (
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// contents is what any part of an exported model holds. Its fields are exported only for package nn to find.
type contents struct {
	nn.Mode
	OwnParameters []torch.NamedTensor
	OwnBuffers    []torch.NamedTensor `nn:",buffer"`
	OwnTransients []torch.NamedTensor `nn:",buffer,nonpersistent"`
	OwnParts      []nn.NamedModule

	part *part `nn:"-"`
}

func (c *contents) own() *contents { return c }

// PythonClass returns the name of the module's class, such as "BertLayer", or "" if the archive lacks it.
func (c *contents) PythonClass() string {
	return printable(c.part.class[strings.LastIndexByte(c.part.class, '.')+1:])
}

func (c *contents) list(r role) *[]torch.NamedTensor {
	switch r {
	case parameter:
		return &c.OwnParameters
	case buffer:
		return &c.OwnBuffers
	}
	return &c.OwnTransients
}

// module is a part that takes wrappers.
type module struct {
	nn.Hooks
	contents
}

// holder is a part that does not, such as a ModuleList.
type holder struct{ contents }

// WhyNoWrappers is for the error of nn.Wrap.
func (h *holder) WhyNoWrappers() string {
	if h.part.refusal != "" {
		return h.part.refusal
	}
	return "the exported graph has no call of it"
}

// fieldOf returns where one of Gallop's layers keeps a tensor.
func fieldOf(layer nn.Layer, key string) **torch.Tensor {
	if l, ok := layer.(*nn.Linear); ok {
		if key == "weight" {
			return &l.Weight
		}
		return &l.Bias
	}
	b := layer.(*nn.BatchNorm)
	switch key {
	case "weight":
		return &b.Weight
	case "bias":
		return &b.Bias
	case "running_mean":
		return &b.RunningMean
	case "running_var":
		return &b.RunningVar
	}
	return &b.NumBatchesTracked
}

// binding is where a model has each part and slot now. It is made for each pass, since nn.Clone, a strategy or
// the program may have put other tensors in the modules.
type binding struct {
	state  []*torch.Tensor
	layers []nn.Layer
	hooks  []*nn.Hooks
	modes  []*nn.Mode
}

func bind(m *Model) binding {
	o := m.design.outline
	parts := len(o.parts)
	b := binding{make([]*torch.Tensor, len(o.slots)), make([]nn.Layer, parts), make([]*nn.Hooks, parts), make([]*nn.Mode, parts)}
	b.visit(o.parts[0], m)
	return b
}

func (b *binding) visit(p *part, found any) {
	switch m := found.(type) {
	case *Model:
		b.hooks[p.index] = &m.Hooks
	case *module:
		b.hooks[p.index] = &m.Hooks
	case *nn.Linear, *nn.BatchNorm:
		b.visitLayer(p, found)
		return
	}
	holding, ok := found.(interface{ own() *contents })
	if !ok || holding.own().part != p {
		changed(p)
	}
	c := holding.own()
	b.modes[p.index] = &c.Mode
	parts := c.OwnParts
	if p.norm != nil && len(parts) > 0 {
		b.visitLayer(p, parts[0].Module)
		parts = parts[1:]
	} else {
		b.visitTensors(p, c)
	}
	if len(parts) != len(p.children) {
		changed(p)
	}
	for i, child := range p.children {
		b.visit(child, parts[i].Module)
	}
}

func (b *binding) visitTensors(p *part, c *contents) {
	var taken [constant]int
	for _, s := range p.slots {
		r := min(s.role, transient)
		list := *c.list(r)
		if taken[r] >= len(list) || list[taken[r]].Name != s.key {
			changed(p)
		}
		b.state[s.index] = list[taken[r]].Tensor
		taken[r]++
	}
}

func (b *binding) visitLayer(p *part, found any) {
	_, linear := found.(*nn.Linear)
	_, norm := found.(*nn.BatchNorm)
	if fits := linear && p.linear || norm && p.norm != nil; !fits {
		changed(p)
	}
	layer := found.(nn.Layer)
	b.layers[p.index] = layer
	for _, s := range p.slots {
		b.state[s.index] = *fieldOf(layer, s.key)
	}
}

func changed(p *part) {
	native.Fail("the lists of tensors and parts in %s have been changed, and no longer fit the exported graph", p)
}

// training is false of a layer, which is never asked.
func (b *binding) training(p *part) bool {
	return b.modes[p.index] != nil && b.modes[p.index].Training()
}
