package export

import (
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/sym"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

var (
	gradMode      = native.NewFunc("mode.grad")
	enterAutocast = native.NewFunc("autocast.enter")
)

// An action takes tensors and numbers, and returns new ones.
type action interface {
	do(p *pass, args []any) (results []any)
}

type callOperator struct {
	op    *native.Func
	names []string // of the arguments that are not in the schema's order
}

func (a callOperator) do(_ *pass, args []any) []any {
	c := a.op.Begin()
	for i, arg := range args {
		if a.names[i] != "" {
			c.Named(a.names[i])
		}
		c.Value(arg)
	}
	c.Run()
	defer c.End()
	return fromNative(c.Rest())
}

func fromNative(results native.Values) []any {
	for i, result := range results {
		switch result := result.(type) {
		case *native.Tensor:
			results[i] = (*torch.Tensor)(result)
		case native.Values:
			results[i] = fromNative(result)
		}
	}
	return results
}

type calculate struct{ f sym.Function }

func (a calculate) do(_ *pass, args []any) []any {
	result, err := a.f.Call(args...)
	if err != nil {
		native.Fail("%w", err)
	}
	return []any{result}
}

type callLayer struct{ part *part }

func (a callLayer) do(p *pass, args []any) []any {
	return []any{p.layers[a.part.index].Forward(asTensor(args[0]))}
}

// choice takes a condition, and then the inputs of both branches.
type choice struct{ then, otherwise *block }

func (a choice) do(p *pass, args []any) []any {
	condition := args[0]
	if t, ok := condition.(*torch.Tensor); ok {
		condition = t.Item()
	}
	taken, other := a.then, a.otherwise
	if !sym.Truth(condition) {
		taken, other = other, taken
	}
	results := p.run(taken, args[1:])
	if torch.IsGradEnabled() {
		idle := asTensors(args[1:])
		for _, index := range other.slots {
			idle = append(idle, p.state[index])
		}
		addZeroGradients(results, idle)
	}
	return results
}

// addZeroGradients makes results depend on tensors, with a gradient of zero. That is what PyTorch's cond gives the
// branch that it did not take, and so every rank has a gradient to share.
func addZeroGradients(results []any, tensors []*torch.Tensor) {
	tensors = slices.DeleteFunc(tensors, func(t *torch.Tensor) bool { return t == nil || !t.RequiresGrad() })
	for i, result := range asTensors(results) {
		if len(tensors) == 0 || result == nil || !result.DType().IsFloatingPoint() {
			continue
		}
		results[i] = torch.Tidy(func() *torch.Tensor {
			zero := torch.Zeros([]int{}, result.DType(), result.Device())
			for _, t := range tensors {
				zero = zero.Add(t.Unsqueeze(0).Narrow(0, 0, 0).Sum().To(result.DType()))
			}
			return result.Add(zero)
		})
		result.Free()
	}
}

type enterRegion struct {
	*region
	inner *block
}

func (a enterRegion) do(p *pass, args []any) (results []any) {
	inside := func() { results = p.run(a.inner, args) }
	switch {
	case a.autocast == 0:
		native.InMode(gradMode, inside, a.grad)
	case a.deviceType == "" || a.deviceType == p.device.Type():
		native.InMode(enterAutocast, inside, p.device, a.autocast)
	default:
		inside()
	}
	return results
}

// callModule has tensors first among its inputs and its outputs, and then numbers.
type callModule struct {
	part                  *part
	inner                 *block
	tensorsIn, tensorsOut int
}

func (a callModule) do(p *pass, args []any) []any {
	hooks := p.hooks[a.part.index]
	if hooks == nil || *hooks == (nn.Hooks{}) {
		return p.run(a.inner, args)
	}
	before := p.snapshot(a.inner)
	returned := false
	var numbers []any
	tensors := hooks.RunAll(asTensors(args[:a.tensorsIn]), func(inputs []*torch.Tensor) []*torch.Tensor {
		inputsAndNumbers := append(asValues(inputs), args[a.tensorsIn:]...)
		if returned { // It is being recomputed.
			return asTensors(p.from(before).run(a.inner, inputsAndNumbers)[:a.tensorsOut])
		}
		results := p.run(a.inner, inputsAndNumbers)
		numbers = results[a.tensorsOut:]
		return asTensors(results[:a.tensorsOut])
	})
	returned = true
	if len(tensors)+len(numbers) < len(a.inner.outputs) {
		native.Fail("a wrapper of %s did not call next, so its outputs after the first are missing", a.part)
	}
	return append(asValues(tensors), numbers...)
}

// snapshot copies the buffers that may have changed by the time that a block is recomputed.
func (p *pass) snapshot(b *block) map[int]*torch.Tensor {
	if len(b.volatile) == 0 || !torch.IsGradEnabled() {
		return nil
	}
	copies := map[int]*torch.Tensor{}
	for _, index := range b.volatile {
		if !p.state[index].RequiresGrad() {
			copies[index] = p.state[index].Clone().Keep()
		}
	}
	return copies
}

// from returns a pass that starts from a snapshot, and so updates no buffer twice.
func (p *pass) from(snapshot map[int]*torch.Tensor) *pass {
	again := &pass{binding: p.binding, device: p.device}
	if len(snapshot) > 0 {
		again.state = slices.Clone(p.state)
	}
	for index, t := range snapshot {
		again.state[index] = t.Clone()
	}
	return again
}
