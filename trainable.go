package gallop

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/attempt"
	"github.com/gallop-ml/gallop/internal/frozen"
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
// A parameter that has been saved once stays in the checkpoints. A program that unfreezes one in the middle of a run
// must do so again before it resumes.
func Trainable(model any) any { return &trainable{model: model, saved: map[*torch.Tensor]bool{}} }

// frozenSuffix ends the name of the part that has the digests.
const frozenSuffix = ".frozen"

type trainable struct {
	model any
	saved map[*torch.Tensor]bool
}

// wholeModelOf returns any other part as it is.
func wholeModelOf(p any) any {
	if t, ok := p.(*trainable); ok {
		return t.model
	}
	return p
}

// addParts is a collective call.
func (t *trainable) addParts(ctx context.Context, a *Accelerator, name string, parts, given checkpoint.State) error {
	if a.can.ModelParallel {
		return fmt.Errorf("Trainable does not work under the strategy %T, where each rank has its own part of the model", a.strategy)
	}
	if given[name+frozenSuffix] != nil {
		return fmt.Errorf("Trainable needs the name %q for its digests: rename that part", name+frozenSuffix)
	}
	var saved map[string]*torch.Tensor
	var others []torch.NamedTensor
	err := attempt.Do(func() error {
		if saved, others = t.divide(); len(saved) == 0 {
			return errors.New("every parameter is frozen, so Trainable has nothing to save")
		}
		return nil
	})
	if err != nil {
		return err
	}
	digests, err := frozen.Digest(ctx, a.groupFor("the digests of frozen weights"), others)
	if err != nil {
		return err
	}
	dict := checkpoint.Model(saved)
	m := &part.Managed{Wrapper: part.Wrapper{Subject: saved}, Save: dict.State, Plain: true, Origin: &a.watch(t.model).origin}
	m.Around = func(change func()) error { return a.ChangeModel(ctx, t.model, change) }
	m.Load = func(state torch.State) (err error) {
		changeErr := m.Around(func() { err = dict.LoadState(state) })
		return cmp.Or(changeErr, err)
	}
	parts[name] = m
	parts[name+frozenSuffix] = digests
	return nil
}

// divide returns what is saved, and the parameters that are not.
func (t *trainable) divide() (saved map[string]*torch.Tensor, others []torch.NamedTensor) {
	omitted := map[*torch.Tensor]bool{}
	for _, p := range nn.Parameters(t.model) {
		if p.Tensor.RequiresGrad() {
			t.saved[p.Tensor] = true
		}
		if !t.saved[p.Tensor] {
			omitted[p.Tensor] = true
			others = append(others, p)
		}
	}
	saved = nn.StateDict(t.model)
	for key, tensor := range saved {
		if omitted[tensor] {
			delete(saved, key)
		}
	}
	return saved, others
}
