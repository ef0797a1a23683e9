package gallop

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gallop-ml/gallop/internal/drift"
	"github.com/gallop-ml/gallop/torch"
)

// averagingWatch keeps an optimizer from stepping with gradients that are its rank's own.
//
// The slip is a plain loss.Backward(), but that cannot be refused where it is made: a program may use
// it to accumulate before its last Backward, or for the gradient of an input, or may average by hand.
// It becomes wrong at the step.
type averagingWatch struct {
	steppedAfter int  // so many synchronised passes
	byHand       int  // steps in a row whose gradients came another way, and yet were the same on all ranks
	compared     bool // the ranks' weights, before a step
	rates        drift.Rates
}

// looksUnaveraged reports whether an optimizer's gradients may not all have come from Backward.
func (a *Accelerator) looksUnaveraged(o *optimizerRecord) bool {
	return o.averaging.steppedAfter == a.replicas.passes || a.hasLocalGradients(o)
}

func (a *Accelerator) hasLocalGradients(o *optimizerRecord) bool {
	return a.replicas.replicator.HasLocalGradients(o.params)
}

// checkAveraged is a collective only if the gradients look wrong.
func (a *Accelerator) checkAveraged(ctx context.Context, o *optimizerRecord) error {
	if _, err := a.followOptimizers(ctx); err != nil || !a.replicas.promised() {
		return err
	}
	w := &o.averaging
	if !a.looksUnaveraged(o) {
		w.byHand = 0
		return nil
	}
	// A program that averages by hand pays for the comparison less and less often.
	const alwaysCompared, thenEvery = 8, 1024
	sharded := a.can.ShardsGradients()
	if !sharded && w.byHand > alwaysCompared && !isDue(w.byHand, thenEvery) {
		w.byHand++
		return nil
	}
	gradients := sketchGradients(o)
	if sharded { // averaging would have moved them to the shards
		if gradients = slices.DeleteFunc(gradients, func(g drift.Weight) bool { return g.Count == 0 }); len(gradients) > 0 {
			return drift.Unaveraged(gradients)
		}
		return nil
	}
	err := a.compare(ctx, a.dataFor("comparing gradients that did not come from acc.Backward"), drift.Summary{Weights: gradients}, drift.CompareGradients)
	if err == nil {
		w.byHand++
	}
	return err
}

// sketchGradients gives a count of 0 to a parameter that has no gradient.
func sketchGradients(o *optimizerRecord) (gradients []drift.Weight) {
	torch.Scope(func() {
		var sketcher drift.Sketcher
		for _, p := range o.params {
			var w drift.Weight
			if identity(p.Tensor) != 0 && p.Tensor.Grad() != nil {
				w = sketcher.Sketch(p.Tensor.Grad())
			}
			w.Model = "the optimizer"
			w.Name = p.Name
			gradients = append(gradients, w)
		}
	})
	return gradients
}

// noteRates goes before a step.
func (o *optimizerRecord) noteRates() {
	for _, g := range o.opt.Groups() {
		o.averaging.rates.Sum += g.LR
		o.averaging.rates.Last = g.LR
	}
}

// compareBeforeStep compares the weights before an optimizer's first step, so that a run which went
// wrong before it began, as by loading weights on one rank, ends now rather than at its first save.
// After the step would be too late for a sharded strategy, whose ranks then have one blend of them all.
func (a *Accelerator) compareBeforeStep(ctx context.Context, o *optimizerRecord) error {
	w := &o.averaging
	w.steppedAfter = a.replicas.passes
	if !a.replicas.promised() {
		return nil
	}
	a.noteWritesToShards(o)
	if w.compared {
		return nil
	}
	w.compared = true
	o.markWrites() // what is about to be stepped is past being written back
	// Any other error has failed the group. A step does not report those: the next collective does.
	if finding, ok := errors.AsType[drift.Finding](a.compareReplicas(ctx, drift.Training)); ok {
		return fmt.Errorf("before the optimizer's first step, %w", finding)
	}
	return nil
}

// noteWritesToShards remembers a later change to the weights, which such a blend would hide as well.
func (a *Accelerator) noteWritesToShards(o *optimizerRecord) {
	if !a.can.ShardsGradients() {
		return
	}
	for _, m := range o.models {
		a.replicas.wrote = a.replicas.wrote || len(listWrites.Call(m.writes).Ints(0)) > 0
	}
}
