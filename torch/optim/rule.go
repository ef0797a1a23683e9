package optim

import (
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Rule defines an optimizer of your own by how it updates one parameter.
type Rule struct {
	// Name is saved with the state, so that no other optimizer loads it.
	Name string
	// Slots names each parameter's state: tensors like the parameter, which start at zero.
	Slots []string
	// Update changes param and its slots in place, and must not change grad. Step counts the
	// parameter's updates from 1. Update runs under [torch.NoGrad], in a scope of its own. The
	// gradient is dense, and already negated for [Maximize]; the other settings are Update's to apply.
	Update func(g *Group, param, grad *torch.Tensor, slots []*torch.Tensor, step int)
}

// New returns an optimizer that applies rule. It takes any option, and every default is zero.
func New(rule Rule, params []torch.NamedTensor, lr float64, options ...Option) *Standard {
	if rule.Name == "" || rule.Update == nil {
		native.Fail("optim.New: the rule needs a Name and an Update")
	}
	names := append([]string{stepSlot}, rule.Slots...)
	for i, name := range names {
		if name == "" || strings.Contains(name, ".") || slices.Contains(names[:i], name) {
			native.Fail("%s: a slot cannot be called %q: names must differ, have no dot, and not be %q", rule.Name, name, stepSlot)
		}
	}
	return newStandard(algorithm{
		name:     rule.Name,
		mixes:    true,
		required: names,
		prepare:  func(_ *Group, param *torch.Tensor, s slots) { ensure(s, param, names...) },
		update: func(g *Group, param, grad *torch.Tensor, s slots, step float64) {
			ordered := make([]*torch.Tensor, len(names)-1)
			for i, name := range names[1:] {
				ordered[i] = s[name]
			}
			rule.Update(g, param, grad, ordered, int(step))
		},
	}, params, lr, options)
}
