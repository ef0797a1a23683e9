package nn

import (
	"reflect"
	"slices"

	"github.com/gallop-ml/gallop/torch"
)

// A chain is the wrappers of one module. It never changes: attaching or removing a wrapper makes a new
// one, so a pass that has begun, and its recomputation, finish with the wrappers that they began with.
type chain struct {
	module any     // for Run, which is not told whose Hooks it has
	links  []*link // from the outermost
}

type link struct {
	wrapper   any // a Wrapper or a recomputation
	innermost bool
	cloned    bool
}

type tensors = []*torch.Tensor

// A pass is a module's arithmetic, alone or inside some of its wrappers.
type pass func(inputs tensors) (outputs tensors)

// attach puts a wrapper outside the others of its kind, and returns a function that removes it.
func (h *Hooks) attach(module any, added *link) (remove func()) {
	if h.aside {
		module = nil
	}
	links, at := h.chain.all(), 0
	if added.innermost {
		if slices.ContainsFunc(links, added.repeats) {
			return func() {}
		}
		for at < len(links) && !links[at].innermost {
			at++
		}
	}
	h.chain = newChain(module, slices.Insert(links, at, added))
	return func() {
		h.chain = newChain(module, slices.DeleteFunc(h.chain.all(), func(l *link) bool { return l == added }))
	}
}

func (l *link) repeats(earlier *link) bool {
	return reflect.ValueOf(l.wrapper).Comparable() && l.wrapper == earlier.wrapper && (earlier.cloned || !l.cloned)
}

func newChain(module any, links []*link) *chain {
	if len(links) == 0 {
		return nil
	}
	return &chain{module, links}
}

// all returns a copy of the links. Here and in run, the chain may be nil.
func (c *chain) all() []*link {
	if c == nil {
		return nil
	}
	return slices.Clone(c.links)
}

// run returns new handles, so that a caller who frees them leaves alone those that a wrapper has kept.
func (c *chain) run(module any, inputs tensors, forward pass) tensors {
	for _, l := range slices.Backward(c.all()) {
		if r, ok := l.wrapper.(recomputation); ok {
			forward = r.around(forward, module)
		} else {
			forward = around(forward, l.wrapper.(Wrapper))
		}
	}
	return torch.Tidy(func() tensors {
		outputs := slices.Clone(forward(inputs))
		for i, t := range outputs {
			if t != nil {
				outputs[i] = call(sameTensor, t)
			}
		}
		return outputs
	})
}

func (c *chain) runOne(module any, x *torch.Tensor, forward Func) *torch.Tensor {
	return c.run(module, tensors{x}, func(inputs tensors) tensors { return tensors{forward(inputs[0])} })[0]
}

// around shows a wrapper the first input and the first output, and carries the others past it.
func around(inner pass, w Wrapper) pass {
	return func(inputs tensors) tensors {
		var others tensors
		first := w.Wrap(inputs[0], func(x *torch.Tensor) *torch.Tensor {
			replaced := slices.Clone(inputs)
			for i, t := range inputs {
				if t == inputs[0] {
					replaced[i] = x
				}
			}
			outputs := inner(replaced)
			others = outputs[1:]
			return outputs[0]
		})
		return append(tensors{first}, others...)
	}
}
