package nn

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Hooks holds the wrappers around a module's Forward. Gallop's layers have it. A block of your own
// embeds it, and hands its arithmetic to [Hooks.Run]:
//
//	func (b *Block) Forward(x *torch.Tensor) *torch.Tensor { return b.Hooks.Run(x, b.forward) }
//
// [Wrap], [OnForward] and [Recompute] then work on that block. The zero value has no wrappers.
type Hooks struct {
	chain *chain
	aside bool // see hooksAside
}

// Run returns forward(x), through the module's wrappers. As torch.Tidy does, it frees the tensors
// that were made on the way.
//
// Under [Recompute], forward runs again in the backward pass. If it reads other tensors than x and the
// module's own, such as a mask, use [Hooks.RunAll].
func (h *Hooks) Run(x *torch.Tensor, forward Func) *torch.Tensor {
	if h.chain == nil {
		return forward.Forward(x)
	}
	return h.chain.runOne(h.chain.module, x, forward)
}

// RunAll is [Hooks.Run] for a module with several inputs or outputs, any of which but the first may
// be nil. Wrappers see the first of each. If one replaces the first input, it does so wherever that
// handle appears, so self-attention stays self-attention. If one does not call next, only the first
// output is returned.
func (h *Hooks) RunAll(inputs []*torch.Tensor, forward func(inputs []*torch.Tensor) (outputs []*torch.Tensor)) []*torch.Tensor {
	if len(inputs) == 0 || forward == nil {
		native.Fail("RunAll: needs a function and at least one input")
	}
	var module any
	if h.chain != nil {
		module = h.chain.module
	}
	return h.chain.run(module, inputs, func(inputs tensors) tensors {
		outputs := forward(inputs)
		if len(outputs) == 0 {
			native.Fail("RunAll: the function returned no tensor")
		}
		return outputs
	})
}

// hooked is a module that takes wrappers. Go promotes the method, so a struct that embeds a layer
// shares that layer's wrappers, unless it has Hooks of its own.
type hooked interface {
	// hooks may return nil, unless create is set.
	hooks(create bool) *Hooks
}

func (h *Hooks) hooks(bool) *Hooks { return h }

// chainOf returns nil for a module without wrappers.
func chainOf(module hooked) *chain {
	if h := module.hooks(false); h != nil {
		return h.chain
	}
	return nil
}

// runLayer is Run for Gallop's own layers. They free their temporaries themselves, so that one without
// wrappers pays for neither a scope nor a closure.
func runLayer[L hooked](layer L, forward func(L, *torch.Tensor) *torch.Tensor, x *torch.Tensor) *torch.Tensor {
	wrappers := chainOf(layer)
	if wrappers == nil {
		return forward(layer, x)
	}
	return wrappers.runOne(layer, x, func(x *torch.Tensor) *torch.Tensor { return forward(layer, x) })
}

// runLayerAll is the same for RunAll. The tensors among the options travel as further inputs.
func runLayerAll(layer hooked, inputs tensors, options []Option, forward func(tensors, []Option) tensors) tensors {
	wrappers := chainOf(layer)
	if wrappers == nil {
		return forward(inputs, options)
	}
	count := len(inputs)
	options = slices.Clone(options)
	for _, option := range options {
		t, _ := option.value.(*torch.Tensor)
		inputs = append(inputs, t)
	}
	return wrappers.run(layer, inputs, func(inputs tensors) tensors {
		options := slices.Clone(options)
		for i, t := range inputs[count:] {
			if t != nil {
				options[i].value = t
			}
		}
		return forward(slices.Clone(inputs[:count]), options)
	})
}

func checkAllOutputs(layer string, outputs tensors) {
	if len(outputs) == 1 {
		native.Fail("%s: a wrapper did not call next, so the outputs after the first are missing", layer)
	}
}
