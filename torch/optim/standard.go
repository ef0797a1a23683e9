package optim

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
)

// Standard is an [Optimizer] that updates each parameter by one rule: PyTorch's, or a [Rule] of
// your own. It keeps the groups and the state.
type Standard struct {
	algorithm
	groups  []*Group
	records map[string]*record // by parameter name
	visit   int                // counts steps, to find a name that comes twice in one

	given [][]torch.NamedTensor // each group's parameters, as AddGroup got them
	// roster has every parameter that was added, so that AddGroup need not look at the older ones. The
	// program may have changed their groups since, so after an AddGroup the next step looks again.
	roster    roster
	unchecked bool

	beforeStep, afterStep hooks
}

// slots is one parameter's state. Each tensor is shaped like the parameter, except that under
// stepSlot, which is a float32 count as in PyTorch.
type slots = map[string]*torch.Tensor

const stepSlot = "step"

type record struct {
	slots slots
	visit int
}

// algorithm is what differs between optimizers.
type algorithm struct {
	name     string
	defaults Group
	options  []string // those that it takes; nil for any
	// mixes is set unless each element's update is known to depend on that element alone.
	mixes bool
	// required are the slots of every parameter that has state. optional ones depend on settings.
	required, optional []string
	// prepare makes the slots that a parameter lacks.
	prepare func(g *Group, param *torch.Tensor, s slots)
	// update steps one parameter, whose count is step by now.
	update func(g *Group, param, grad *torch.Tensor, s slots, step float64)
	// fused, which may be nil, steps a batch unless skip is set.
	fused func(g *Group, b *batch, skip *torch.Tensor)
	// declines, which may be nil, says that fused cannot take this parameter now.
	declines func(g *Group, kind int, s slots) bool
	// takesSparse is nil for an algorithm that never does.
	takesSparse func(g *Group) bool
}

func newStandard(a algorithm, params []torch.NamedTensor, lr float64, options []Option) *Standard {
	if len(params) == 0 {
		native.Fail("%s: there are no parameters to train: are the model's layers in exported fields?", a.name)
	}
	o := &Standard{algorithm: a, records: map[string]*record{}}
	o.defaults = o.configure(options)
	o.AddGroup(params, lr)
	return o
}

func (o *Standard) configure(options []Option) Group {
	g := o.defaults
	for _, option := range options {
		if option.set == nil {
			continue
		}
		if o.options != nil && !slices.Contains(o.options, option.name) {
			native.Fail("%s has no option %s: it takes %s", o.name, option.name, strings.Join(o.options, ", "))
		}
		option.set(&g)
	}
	return g
}

// AddGroup adds parameters that have their own learning rate. Their other settings are those that
// the optimizer was made with, changed by options.
func (o *Standard) AddGroup(params []torch.NamedTensor, lr float64, options ...Option) {
	g := o.configure(options)
	g.Params, g.LR = slices.Clone(params), lr
	o.must(g.check())
	if o.roster.add(params) != nil { // perhaps against a parameter that has left its group
		o.must(o.checkParameters(params))
	}
	o.unchecked = len(o.groups) > 0
	o.groups = append(o.groups, &g)
	o.given = append(o.given, slices.Clone(params))
}

// checkParameters makes the roster anew from the groups as they are now, and more.
func (o *Standard) checkParameters(more []torch.NamedTensor) error {
	o.roster = roster{}
	return errors.Join(o.roster.add(Parameters(o)), o.roster.add(more))
}

// Groups returns the live groups, in the order they were added.
func (o *Standard) Groups() []*Group { return slices.Clip(o.groups) }

// Elementwise reports whether each element's update is known to depend on that element alone, so that
// a strategy may shard a parameter at any point. It is for PyTorch's rules, and not for a [Rule] of
// your own, which may look at a parameter as a whole.
func (o *Standard) Elementwise() bool { return !o.mixes }

func (o *Standard) must(err error) {
	if err != nil {
		native.Fail("%s: %w", o.name, err)
	}
}

var identity = native.NewFunc("optim.identity")

// roster finds parameters that share a name or a tensor.
type roster struct {
	names   map[string]bool
	tensors map[int]string
}

func (r *roster) add(params []torch.NamedTensor) error {
	if r.names == nil {
		r.names = map[string]bool{}
		r.tensors = map[int]string{}
	}
	for i, p := range params {
		switch {
		case p.Name == "":
			return fmt.Errorf("parameter %d has no name, which its state is saved under", i)
		case p.Tensor == nil:
			return fmt.Errorf("parameter %q is nil", p.Name)
		case !p.Tensor.IsLeaf():
			return fmt.Errorf("parameter %q was computed from another tensor, so it gets no gradient: Detach it, then SetRequiresGrad", p.Name)
		}
		id := identity.Call(p.Tensor).Int(0)
		if other, ok := r.tensors[id]; ok {
			return fmt.Errorf("parameters %q and %q are one tensor, which would be updated twice: list it once", other, p.Name)
		}
		if r.names[p.Name] {
			return errSameName(p.Name)
		}
		r.names[p.Name] = true
		r.tensors[id] = p.Name
	}
	return nil
}

func errSameName(name string) error {
	return fmt.Errorf("two parameters are called %q: give each model's a prefix with optim.Prefixed", name)
}

// ensure makes the named slots that s lacks, filled with zeros.
func ensure(s slots, param *torch.Tensor, names ...string) {
	for _, name := range names {
		switch {
		case s[name] != nil:
		case name == stepSlot:
			s[name] = torch.Zeros(nil, torch.Float32).Keep()
		default:
			s[name] = param.ZerosLike().Keep()
		}
	}
}
