package gallop

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/gallop-ml/gallop/checkpoint"
	"github.com/gallop-ml/gallop/internal/finite"
	"github.com/gallop-ml/gallop/internal/part"
	"github.com/gallop-ml/gallop/torch"
	"github.com/gallop-ml/gallop/torch/nn"
	"github.com/gallop-ml/gallop/torch/optim"
)

// watchlist follows a run's models and optimizers from how the program set them up, so that a
// checkpoint and the end of the run can tell what has become of them.
type watchlist struct {
	parts []*watched
	// tolerant means that the program has had ErrNonFinite already, or has allowed such state.
	tolerant bool
}

type watched struct {
	subject    any // a pointer to a model or an optimizer
	origin     part.Origin
	since      int  // the count of updates when it was first seen
	preparedAt int  // the count of updates, or -1
	saved      bool // it is named in some Checkpoints
}

// watch returns nil for anything but a pointer to a model or an optimizer.
func (a *Accelerator) watch(subject any) *watched {
	_, isOptimizer := subject.(optim.Optimizer)
	if !isModel(subject) && (!isOptimizer || reflect.TypeOf(subject).Kind() != reflect.Pointer) {
		return nil
	}
	list := &a.watchlist
	at := slices.IndexFunc(list.parts, func(w *watched) bool { return w.subject == subject })
	if at < 0 {
		at = len(list.parts)
		list.parts = append(list.parts, &watched{subject: subject, since: a.updates, preparedAt: -1})
		list.parts[at].origin.Watch.Optimizer = isOptimizer
	}
	w := list.parts[at]
	if a.updates > w.since {
		w.origin.Settle()
	}
	return w
}

func isModel(part any) bool {
	_, isTensor := part.(*torch.Tensor)
	t := reflect.TypeOf(part)
	return !isTensor && t != nil && t.Kind() == reflect.Pointer && t.Elem().Kind() == reflect.Struct
}

// observe takes a part as it is now for the program's design, unless training has begun.
func (w *watched) observe() {
	_ = torch.Try(func() { w.origin.Observe(w.subject, w.tensors) }) // a save reports what is wrong
}

// tensors involves no other rank.
func (w *watched) tensors() map[string]*torch.Tensor {
	if opt, ok := w.subject.(optim.Optimizer); ok {
		state, _ := opt.State()
		return state.Tensors
	}
	return nn.StateDict(w.subject)
}

func (a *Accelerator) notePrepared(subject any) {
	if w := a.watch(subject); w != nil {
		w.preparedAt = a.updates
		w.observe()
	}
}

// findNonFinite looks at this rank's prepared models and optimizers. One that the run has left behind
// for a newer one, as a search for a learning rate does, is only suspect.
func (a *Accelerator) findNonFinite() finite.Verdict {
	latest := 0
	for _, w := range a.watchlist.parts {
		latest = max(latest, w.preparedAt)
	}
	var all finite.Findings
	for _, w := range a.watchlist.parts {
		if w.preparedAt < 0 {
			continue
		}
		var findings finite.Findings
		// The program may have freed a part that it is done with.
		_ = torch.Try(func() { findings = w.origin.Watch.Check(fmt.Sprintf("the %T", w.subject), w.tensors()) })
		for _, finding := range findings {
			finding.Poisoned = finding.Poisoned && (w.saved || w.preparedAt == latest)
			all = append(all, finding)
		}
	}
	return all.Verdict()
}

// checkFinite keeps a run that has ruined its weights from ending well.
func (a *Accelerator) checkFinite() error {
	// A GPU whose collectives have failed may never answer. A later closer returns that error.
	if finished := !a.failed && a.awaitGPU() == nil; !finished || len(a.optimizers) == 0 {
		return nil
	}
	verdict := a.findNonFinite()
	if verdict != (finite.Verdict{}) { // besides the error, which a deferred Close drops
		a.logger.Warn("the run ends with state that has turned non-finite", "found", verdict.String())
	}
	if verdict.Poisoned == "" || a.watchlist.tolerant {
		return nil
	}
	return fmt.Errorf("at the end of the run, %w: %s; look for a NaN in the data or the loss, or lower the learning rate", checkpoint.ErrNonFinite, verdict.Poisoned)
}
