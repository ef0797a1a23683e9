package torch

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
)

// Function is an operation with a gradient of your own, like a torch.autograd.Function. Values other
// than tensors reach its two passes as the variables that they close over.
//
// Each pass runs in a [Scope] of its own, so tensors go from one to the other through
// [FunctionContext.Save]. A panic in either becomes the [*Error] of the Apply or Backward that ran
// it, which wraps the panic's value if that is an error.
type Function struct {
	// Forward computes the outputs, with recording off. Inputs and outputs may be nil.
	Forward func(ctx *FunctionContext, inputs []*Tensor) []*Tensor
	// Backward takes a gradient for each output and returns one for each input, or nil where there is
	// none. It can itself be differentiated if it uses only its arguments and saved inputs or outputs.
	// On a GPU it runs on another goroutine.
	Backward func(ctx *FunctionContext, grads []*Tensor) []*Tensor
	// NilGrads passes Backward nil, not zeros, for an output that got no gradient.
	NilGrads bool
}

var (
	applyFunction         = native.NewFunc("function.apply")
	saveForBackward       = native.NewFunc("function.save")
	markDirty             = native.NewFunc("function.mark_dirty")
	markNonDifferentiable = native.NewFunc("function.mark_non_differentiable")
)

// Apply runs Forward, and records the call for autograd.
func (f Function) Apply(inputs ...*Tensor) []*Tensor {
	if f.Forward == nil || f.Backward == nil {
		native.Fail("Function.Apply: the function needs both Forward and Backward")
	}
	in := presenceOf(inputs)
	inputs = resolved(in, inputs)
	var out presence // set by the forward pass, for the backward pass
	recording := IsGradEnabled()
	needed := make([]bool, len(inputs))
	for i, input := range inputs {
		needed[i] = recording && input != nil && input.RequiresGrad()
	}
	forward := func(args native.Values) []any {
		ctx := &FunctionContext{marks: args.Object(0), needed: needed}
		defer ctx.endForward()
		outputs := f.Forward(ctx, expand(in, tensorsAt(args, 1)))
		out = presenceOf(outputs)
		return []any{out.compact(outputs)}
	}
	backward := func(args native.Values) []any {
		ctx := &FunctionContext{saved: tensorsAt(args, 1)}
		for _, need := range expand(in, args.Ints(2)) {
			ctx.needed = append(ctx.needed, need != 0)
		}
		grads := f.Backward(ctx, expand(out, tensorsAt(args, 0)))
		if len(grads) != len(in) {
			native.Fail("Function.Backward returned %d gradients for %d inputs: return nil where there is none", len(grads), len(in))
		}
		return []any{in.compact(grads)}
	}
	results := applyFunction.Call(in.compact(inputs), native.Callback(forward), native.Callback(backward), !f.NilGrads)
	return expand(out, tensorsAt(results, 0))
}

var resolve = native.NewFunc("lazy.resolve")

// resolved replaces parametrised inputs by their values. An operator would, but Apply is none, and the
// gradient would stop at the placeholder.
func resolved(in presence, inputs []*Tensor) []*Tensor {
	values := expand(in, tensorsAt(resolve.Call(in.compact(inputs)), 0))
	for i, value := range values {
		if value == nil {
			values[i] = inputs[i]
		}
	}
	return values
}

func tensorsAt(values native.Values, i int) []*Tensor { return native.As[Tensor](values.Tensors(i)) }

// presence says which tensors of a list are not nil. libtorch sees only those, so compact drops the
// others on the way there, and expand puts them back.
type presence []bool

func presenceOf(tensors []*Tensor) presence {
	p := make(presence, len(tensors))
	for i, t := range tensors {
		p[i] = t != nil
	}
	return p
}

func (p presence) compact(all []*Tensor) []*Tensor {
	some := make([]*Tensor, 0, len(p))
	for i, present := range p {
		if present {
			some = append(some, all[i])
		}
	}
	return some
}

func expand[T any](p presence, some []T) []T {
	all := make([]T, len(p))
	for i, present := range p {
		if present {
			all[i], some = some[0], some[1:]
		}
	}
	return all
}

// FunctionContext belongs to one pass of a [Function], and is valid only during it.
type FunctionContext struct {
	marks  *native.Object // nil outside Forward
	saved  []*Tensor
	needed []bool
}

func (c *FunctionContext) endForward() {
	c.marks.Free()
	c.marks = nil
}

func (c *FunctionContext) mark(method string, f *native.Func, tensors []*Tensor) {
	if c.marks == nil {
		native.Fail("FunctionContext.%s may be called only during Forward", method)
	}
	f.Call(c.marks, tensors)
}

// Save adds tensors, which may be nil, to those that Backward gets from [FunctionContext.Saved].
func (c *FunctionContext) Save(tensors ...*Tensor) { c.mark("Save", saveForBackward, tensors) }

// Saved returns, during Backward, what Forward saved.
func (c *FunctionContext) Saved() []*Tensor { return slices.Clone(c.saved) }

// NeedsInputGrad reports whether anything will use the gradient of input i.
func (c *FunctionContext) NeedsInputGrad(i int) bool {
	if i < 0 || i >= len(c.needed) {
		native.Fail("NeedsInputGrad(%d): the function has %d inputs", i, len(c.needed))
	}
	return c.needed[i]
}

// MarkDirty says that Forward changed these inputs in place. It must also return them.
func (c *FunctionContext) MarkDirty(inputs ...*Tensor) { c.mark("MarkDirty", markDirty, inputs) }

// MarkNonDifferentiable says that these outputs have no gradient.
func (c *FunctionContext) MarkNonDifferentiable(outputs ...*Tensor) {
	c.mark("MarkNonDifferentiable", markNonDifferentiable, outputs)
}
