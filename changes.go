package gallop

import (
	"context"
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/native"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// modelRecord is a model as it was last prepared. The program may since have added or replaced layers.
type modelRecord struct {
	model  any
	name   string
	params []torch.NamedTensor

	writes    *native.Object // to params, since their last step; nil unless there are replicas
	steppedIn int            // the last update in which an optimizer stepped it, from 1
	trains    bool           // it has been seen in training mode
}

// optimizerRecord is an optimizer as it was last prepared. The program may since have added groups.
type optimizerRecord struct {
	opt    optim.Optimizer
	held   []uintptr           // the identities of what its groups held, which may be shards
	params []torch.NamedTensor // the models' own tensors
	models []*modelRecord      // that have them

	watch     stepWatch
	averaging averagingWatch
	clipped   bool // its present gradients may have a norm that is not finite
	skipped   int  // updates in a row, for that reason
}

// modelRecord returns nil for a model that has not been prepared.
func (a *Accelerator) modelRecord(model any) *modelRecord {
	for _, m := range a.models {
		if m.model == model {
			return m
		}
	}
	return nil
}

// optimizerRecord returns nil for an optimizer that has not been prepared.
func (a *Accelerator) optimizerRecord(opt optim.Optimizer) *optimizerRecord {
	for _, o := range a.optimizers {
		if o.opt == opt {
			return o
		}
	}
	return nil
}

// changed does not allocate for a built-in optimizer, as it is asked in every update.
func (o *optimizerRecord) changed() bool {
	at := 0
	for _, g := range o.opt.Groups() {
		for _, p := range g.Params {
			if at == len(o.held) || o.held[at] != identity(p.Tensor) {
				return true
			}
			at++
		}
	}
	return at != len(o.held)
}

// added returns the parameters that the optimizer has gained.
func (o *optimizerRecord) added() []torch.NamedTensor {
	held := make(map[uintptr]bool, len(o.held))
	for _, id := range o.held {
		held[id] = true
	}
	return slices.DeleteFunc(optim.Parameters(o.opt), func(p torch.NamedTensor) bool { return held[identity(p.Tensor)] })
}

// adopt notes the optimizer as it is now, with the parameters that it gained before any were sharded.
func (o *optimizerRecord) adopt(added []torch.NamedTensor, models []*modelRecord) {
	o.held = o.held[:0]
	for _, p := range optim.Parameters(o.opt) {
		o.held = append(o.held, identity(p.Tensor))
	}
	o.params = append(o.params, added...)
	own := identitiesOf(o.params)
	o.models = slices.DeleteFunc(slices.Clone(models), func(m *modelRecord) bool {
		return !slices.ContainsFunc(m.params, func(p torch.NamedTensor) bool { return own[identity(p.Tensor)] })
	})
	o.averaging.compared = false
}

// identity is the same for all handles to one tensor, and 0 for one that is nil or freed.
func identity(t *torch.Tensor) uintptr { return (*native.Tensor)(t).Identity() }

// identitiesOf leaves out tensors that have been freed.
func identitiesOf(lists ...[]torch.NamedTensor) map[uintptr]bool {
	found := map[uintptr]bool{}
	for _, params := range lists {
		for _, p := range params {
			found[identity(p.Tensor)] = true
		}
	}
	delete(found, 0)
	return found
}

// prepareOwners makes sure that each parameter is in a prepared model, since each rank would otherwise
// train its own. It prepares again any model that has gained one of them.
func (a *Accelerator) prepareOwners(ctx context.Context, params []torch.NamedTensor) (again bool, err error) {
	missing := identitiesOf(params)
	for _, m := range a.models {
		for _, p := range m.params {
			delete(missing, identity(p.Tensor))
		}
	}
	for _, m := range a.models {
		if len(missing) == 0 {
			break
		}
		before := len(missing)
		for _, p := range m.present() {
			delete(missing, identity(p.Tensor))
		}
		if len(missing) < before {
			again = true
			if err := a.PrepareModel(ctx, m.model); err != nil {
				return again, err
			}
		}
	}
	for _, p := range params {
		if missing[identity(p.Tensor)] {
			return again, fmt.Errorf("its parameter %s is in no prepared model: pass that model to Prepare too", p.Name)
		}
	}
	return again, nil
}

// present returns the parameters that the model has now, or none if the program has freed it.
func (m *modelRecord) present() (params []torch.NamedTensor) {
	_ = torch.Try(func() { params = nn.Parameters(m.model) })
	return params
}

// followsGroups reports whether a new group would go wrong unless it is prepared.
func (a *Accelerator) followsGroups() bool {
	return a.replicas.promised() || a.can.weightSharder != nil
}

// followOptimizers prepares the groups that optimizers have gained, where ranks would otherwise train
// them apart. It reports whether that gave any model new weights.
func (a *Accelerator) followOptimizers(ctx context.Context) (copied bool, err error) {
	if !a.followsGroups() {
		return false, nil
	}
	for _, o := range a.optimizers {
		if !o.changed() {
			continue
		}
		err := attempt.Do(func() error {
			again, err := a.prepareOwners(ctx, o.added())
			copied = copied || again
			if err != nil {
				return err
			}
			return a.prepareOptimizer(ctx, o.opt)
		})
		if err != nil {
			return copied, fmt.Errorf("preparing the optimizer's new group: %w", err)
		}
	}
	return copied, nil
}
