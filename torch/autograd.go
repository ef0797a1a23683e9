package torch

import "github.com/gallop-ml/gallop/internal/native"

var (
	requiresGrad    = native.NewFunc("autograd.requires_grad")
	setRequiresGrad = native.NewFunc("autograd.set_requires_grad")
	gradOf          = native.NewFunc("autograd.grad_of")
	setGrad         = native.NewFunc("autograd.set_grad")
	backward        = native.NewFunc("autograd.backward")
	grad            = native.NewFunc("autograd.grad")
	addHook         = native.NewFunc("hooks.add")
	removeHook      = native.NewFunc("hooks.remove")
)

// RequiresGrad reports whether autograd tracks t.
func (t *Tensor) RequiresGrad() bool { return query(requiresGrad, t, (*native.Call).NextBool) }

// SetRequiresGrad turns tracking of a leaf tensor on or off, and returns t.
func (t *Tensor) SetRequiresGrad(on bool) *Tensor {
	setRequiresGrad.Call(t, on)
	return t
}

// Grad returns a new handle to t's accumulated gradient, or nil if it has none.
func (t *Tensor) Grad() *Tensor { return (*Tensor)(query(gradOf, t, (*native.Call).NextTensor)) }

// SetGrad replaces t's gradient with one of the same shape, dtype and device, or with nil.
func (t *Tensor) SetGrad(grad *Tensor) { setGrad.Call(t, grad) }

// GradOption adjusts [Tensor.Backward] or [Grad].
type GradOption func(*gradConfig)

type gradConfig struct {
	seeds       []*Tensor
	retainGraph *bool
	createGraph bool
	allowUnused bool
}

// OutputGrads gives the gradient of each output. It is needed unless the outputs are scalars.
func OutputGrads(grads ...*Tensor) GradOption { return func(c *gradConfig) { c.seeds = grads } }

// RetainGraph keeps the graph, so that it can be differentiated again.
func RetainGraph() GradOption { return func(c *gradConfig) { c.retainGraph = new(true) } }

// CreateGraph records the backward pass itself, for higher-order gradients.
func CreateGraph() GradOption { return func(c *gradConfig) { c.createGraph = true } }

// AllowUnused makes [Grad] return nil for an input that the outputs do not depend on.
func AllowUnused() GradOption { return func(c *gradConfig) { c.allowUnused = true } }

func newGradConfig(options []GradOption) (config gradConfig) {
	for _, option := range options {
		if option != nil {
			option(&config)
		}
	}
	return config
}

// Backward adds t's gradient to the Grad of every leaf tensor that it was computed from.
func (t *Tensor) Backward(options ...GradOption) {
	c := newGradConfig(options)
	backward.Call([]*Tensor{t}, c.seeds, c.retainGraph, c.createGraph, []*Tensor(nil))
}

// Grad returns the gradient of the outputs' sum with respect to each input, and accumulates nothing.
func Grad(outputs, inputs []*Tensor, options ...GradOption) []*Tensor {
	if len(outputs) == 0 || len(inputs) == 0 {
		native.Fail("Grad: got %d outputs and %d inputs, but needs at least one of each", len(outputs), len(inputs))
	}
	c := newGradConfig(options)
	return native.As[Tensor](grad.Call(outputs, c.seeds, c.retainGraph, c.createGraph, inputs, c.allowUnused).Tensors(0))
}

// RegisterHook makes autograd show hook the gradient of t, each time it has been computed and before
// it is used. hook must not change it in place, but may return a replacement, or else nil. Hooks run
// in the order they were added, each in a [Scope] of its own; a panic becomes the backward pass's
// [*Error].
//
// A hook lasts until remove is called or t and its graph are gone. One that refers to t itself keeps
// t from the garbage collector until then.
func (t *Tensor) RegisterHook(hook func(grad *Tensor) *Tensor) (remove func()) {
	if hook == nil {
		native.Fail("RegisterHook: the hook is nil")
	}
	registration := addHook.Call(t, native.Callback(func(args native.Values) []any {
		return []any{hook((*Tensor)(args.Tensor(0)))}
	})).Object(0)
	return func() { removeHook.Call(registration) }
}
