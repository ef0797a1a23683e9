package optim

import (
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

var (
	kindsOf = native.NewFunc("optim.kinds")
	follow  = native.NewFunc("optim.follow")
)

// cpuKind returns the kind of the CPU's fusable parameters of that dtype.
func cpuKind(dtype torch.DType) int { return native.GradientFusable + int(dtype) - 1 }

// batch is the parameters of one group that one fused kernel call updates.
type batch struct {
	kind   int
	params []*torch.Tensor
	slots  []slots
}

// column returns one slot of every parameter, or nothing if it is not in use.
func (b *batch) column(slot string, inUse bool) []*torch.Tensor {
	if !inUse {
		return nil
	}
	tensors := make([]*torch.Tensor, len(b.slots))
	for i, s := range b.slots {
		tensors[i] = s[slot]
	}
	return tensors
}

// Step updates every parameter that has a gradient. It leaves the gradients as they are.
func (o *Standard) Step() { o.StepUnless(nil) }

// StepUnless is Step, but changes nothing if skip, a tensor of one element, is not zero. A fused
// kernel reads skip on its device, so that the host does not wait. This is how a gradient scaler
// skips an update.
func (o *Standard) StepUnless(skip *torch.Tensor) { o.step(skip, false) }

// step with undo is private.StepOrUndo.
func (o *Standard) step(skip *torch.Tensor, undo bool) {
	o.beforeStep.run()
	if skip != nil && skip.Numel() != 1 {
		native.Fail("%s: the flag to skip a step has shape %v, not one element", o.name, skip.Shape())
	}
	kinds := kindsOf.Call(tensorsOf(Parameters(o))).Ints(0)
	o.must(o.checkStep(kinds))
	for _, g := range o.groups {
		o.stepGroup(g, kinds[:len(g.Params)], skip, undo)
		kinds = kinds[len(g.Params):]
	}
	o.afterStep.run()
}

// checkStep finds what would stop a step before anything has changed, and gives each parameter a
// record. Groups are open to change, so the constructor's checks are not enough.
func (o *Standard) checkStep(kinds []int) error {
	if o.unchecked {
		if err := o.checkParameters(nil); err != nil {
			return err
		}
		o.unchecked = false
	}
	o.visit++ // a record that is met twice under one number belongs to two parameters of one name
	for _, g := range o.groups {
		if err := g.check(); err != nil {
			return err
		}
		for i, p := range g.Params {
			if kinds[i] == native.GradientSparse && (o.takesSparse == nil || !o.takesSparse(g)) {
				return fmt.Errorf("%q has a sparse gradient, which only SGD and Adagrad without weight decay take: use one of them, or a dense embedding", p.Name)
			}
			r := o.records[p.Name]
			if r == nil {
				r = &record{slots: slots{}}
				o.records[p.Name] = r
			}
			if r.visit == o.visit {
				return errSameName(p.Name)
			}
			r.visit = o.visit
		}
		kinds = kinds[len(g.Params):]
	}
	return nil
}

func (o *Standard) stepGroup(g *Group, kinds []int, skip *torch.Tensor, undo bool) {
	fuse := o.fused != nil && torch.Kernels() == torch.KernelsTuned
	var batches []batch
	var rest []torch.NamedTensor
	for i, p := range g.Params {
		kind, s := kinds[i], o.records[p.Name].slots
		switch {
		case kind == native.GradientNone:
		case !fuse || kind < native.GradientFusable || o.declines != nil && o.declines(g, kind, s):
			rest = append(rest, p)
		default:
			at := slices.IndexFunc(batches, func(b batch) bool { return b.kind == kind })
			if at < 0 {
				at = len(batches)
				batches = append(batches, batch{kind, make([]*torch.Tensor, 0, len(kinds)-i), make([]slots, 0, len(kinds)-i)})
			}
			o.prepare(g, p.Tensor, s)
			b := &batches[at]
			b.params = append(b.params, p.Tensor)
			b.slots = append(b.slots, s)
		}
	}
	for i := range batches {
		o.fused(g, &batches[i], skip)
	}
	if len(rest) == 0 || !undo && skip != nil && skip.Item() != 0 {
		return
	}
	torch.NoGrad(func() {
		for _, p := range rest {
			torch.Scope(func() {
				if undo {
					o.stepOrUndo(g, p.Tensor, o.records[p.Name].slots, skip)
				} else {
					o.stepOne(g, p.Tensor, o.records[p.Name].slots)
				}
			})
		}
	})
}

// stepOrUndo steps one parameter, and where skip is true puts it and its slots back.
func (o *Standard) stepOrUndo(g *Group, param *torch.Tensor, s slots, skip *torch.Tensor) {
	o.prepare(g, param, s)
	skip = skip.Reshape().To(param.Device(), torch.Bool)
	oldParam, oldSlots := param.Clone(), slots{}
	for name, t := range s {
		if name != stepSlot {
			oldSlots[name] = t.Clone().To(param.Device(), param.DType())
		}
	}
	o.stepOne(g, param, s)
	param.CopyInPlace(torch.Where(skip, oldParam, param))
	for name, t := range s {
		if old := oldSlots[name]; old != nil {
			t.CopyInPlace(torch.Where(skip, old, t))
		} else if name != stepSlot {
			t.MaskedFillScalarInPlace(skip, 0)
		}
	}
}

func (o *Standard) stepOne(g *Group, param *torch.Tensor, s slots) {
	o.prepare(g, param, s)
	shaped := make([]*torch.Tensor, 0, len(s))
	for name, t := range s {
		if name != stepSlot {
			shaped = append(shaped, t)
		}
	}
	follow.Call(param, shaped)
	step := 0.0
	if count := s[stepSlot]; count != nil {
		step = count.AddScalarInPlace(1).Item()
	}
	grad := param.Grad()
	if g.Maximize {
		grad = grad.Neg()
	}
	o.update(g, param, grad, s, step)
}
