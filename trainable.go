package gallop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/frozen"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
)

// Trainable returns a part for [Accelerator.Checkpoints] that leaves out a model's frozen parameters, such as the
// base under an adapter:
//
//	checkpoint.State{"model": gallop.Trainable(model), "opt": opt}
//
// The checkpoint holds the other parameters and the buffers. Of the frozen ones it has only digests, so the
// program must load those weights itself before it resumes, and resuming on different ones is an error. The digests
// are of the values in bfloat16, and do not depend on the ranks or the strategy.
//
// A parameter that trains or changes at any time in the run is saved from then on.
func Trainable(model any) any { return &trainable{model: model, saved: map[*torch.Tensor]bool{}} }

type trainable struct {
	model any
	saved map[*torch.Tensor]bool
	first *frozen.Digests // from the first Resume, Tick or Save

	// For divideQuickly, the parameters that were frozen at its first call.
	watched []torch.NamedTensor
	writes  *native.Object
}

// A division returns what is saved of a trainable, and the digests of the rest.
type division func(*trainable, context.Context, *Accelerator) (map[string]*torch.Tensor, *frozen.Digests, error)

// wholeModelOf returns any other part as it is.
func wholeModelOf(p any) any {
	if t, ok := p.(*trainable); ok {
		return t.model
	}
	return p
}

// addParts is a collective call.
func (t *trainable) addParts(ctx context.Context, a *Accelerator, name string, parts, given checkpoint.State, divide division) error {
	if a.can.ModelParallel {
		return fmt.Errorf("Trainable does not work under the strategy %T, where each rank has its own part of the model", a.strategy)
	}
	if given[name+part.FrozenSuffix] != nil {
		return fmt.Errorf("Trainable needs the name %q for its digests: rename that part", name+part.FrozenSuffix)
	}
	saved, digests, err := divide(t, ctx, a)
	if err != nil {
		return err
	}
	dict, whole := checkpoint.Model(saved), a.watch(t.model)
	whole.observe()
	m := &part.Managed{Wrapper: part.Wrapper{Subject: saved}, Save: dict.State, Load: dict.LoadState, Plain: true, Origin: &whole.origin, Grow: t.adopt}
	a.loadAsChange(ctx, m, t.model)
	parts[name] = m
	parts[name+part.FrozenSuffix] = digests
	return nil
}

// divide is a [division] that reads every frozen weight.
func (t *trainable) divide(ctx context.Context, a *Accelerator) (saved map[string]*torch.Tensor, digests *frozen.Digests, err error) {
	var omitted []torch.NamedTensor
	if err := torch.Try(func() { saved, omitted = nn.StateDict(t.model), t.neverTrained() }); err != nil {
		return nil, nil, err
	}
	if digests, err = frozen.Digest(ctx, a.groupFor("the digests of frozen weights"), omitted); err != nil {
		return nil, nil, err
	}
	t.first = cmp.Or(t.first, digests)
	isOmitted := map[*torch.Tensor]bool{}
	for _, p := range omitted {
		if digests.Changed(p.Name, t.first) { // as by training between two saves, or by merging an adapter
			t.saved[p.Tensor] = true
			digests.Drop(p.Name)
		} else {
			isOmitted[p.Tensor] = true
		}
	}
	maps.DeleteFunc(saved, func(_ string, tensor *torch.Tensor) bool { return isOmitted[tensor] })
	if len(saved) == 0 {
		return nil, nil, errors.New("every parameter is frozen, so Trainable has nothing to save")
	}
	digests.TakeNotes(saved)
	return saved, digests, nil
}

// divideQuickly is a [division] that involves no other rank. It trusts the first digest of a parameter that has not
// been written to.
func (t *trainable) divideQuickly(context.Context, *Accelerator) (saved map[string]*torch.Tensor, digests *frozen.Digests, err error) {
	omitted := t.neverTrained()
	if t.writes == nil {
		t.watched = omitted
		t.writes = watchWrites.Call(tensorsOf(omitted)).Object(0)
	}
	isOmitted, names := map[*torch.Tensor]bool{}, map[string]bool{}
	for _, p := range omitted {
		_, isOmitted[p.Tensor] = t.first.ByName[p.Name]
	}
	for _, at := range listWrites.Call(t.writes).Ints(0) {
		isOmitted[t.watched[at].Tensor] = false
	}
	for _, p := range omitted {
		names[p.Name] = isOmitted[p.Tensor]
	}
	saved = nn.StateDict(t.model)
	maps.DeleteFunc(saved, func(_ string, tensor *torch.Tensor) bool { return isOmitted[tensor] })
	digests = t.first.Only(names)
	digests.TakeNotes(saved)
	return saved, digests, nil
}

// adopt takes in the parameters that a saved run went on to train or change, and reports whether there are any.
func (t *trainable) adopt(keys []string) (grown bool) {
	own := nn.StateDict(t.model)
	omitted := map[*torch.Tensor]bool{}
	for _, p := range t.neverTrained() {
		omitted[p.Tensor] = true
	}
	for _, key := range keys {
		if omitted[own[key]] {
			t.saved[own[key]] = true
			grown = true
		}
	}
	return grown
}

func (t *trainable) neverTrained() (params []torch.NamedTensor) {
	for _, p := range nn.Parameters(t.model) {
		if p.Tensor.RequiresGrad() {
			t.saved[p.Tensor] = true
		}
		if !t.saved[p.Tensor] {
			params = append(params, p)
		}
	}
	return params
}

// noteBases takes the first digests for a run that has not called Resume.
func (c *Checkpoints) noteBases(ctx context.Context) error {
	for _, name := range slices.Sorted(maps.Keys(c.state)) {
		if t, ok := c.state[name].(*trainable); ok && t.first == nil {
			if _, _, err := t.divide(ctx, c.a); err != nil {
				return fmt.Errorf("the state of %q: %w", name, err)
			}
		}
	}
	return nil
}
